"""The fields at the top of a Markdown file.

People write `description: Use when: asked`, which a YAML parser refuses, and `Fixes bug #12`, which it cuts
short. So this reads the top-level fields as the text that their authors meant.
"""

import json
import re

_BLOCK = re.compile(
    r"\s*(?:<!--.*?-->\s*)?---+[^\S\n]*\n(.*?)^[^\S\n]*(?:---+|\.\.\.)[^\S\n]*$\n?", re.S | re.M
)
_KEY = re.compile(r"""(\s*)["']?([A-Za-z][\w-]*)["']?\s*:(.*)""")
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^']|'')*')(?: #.*)?""")


def front_matter(text: str) -> tuple[dict[str, str], str]:
    """The fields, each on one line and with its name in lower case, and the text that follows them."""
    block = _BLOCK.match(text)
    if not block:
        return {}, text
    fields: dict[str, list[str]] = {}
    lines: list[str] = []
    margin: int | None = None
    for line in block[1].split("\n"):
        key = _KEY.match(line)
        if key and (margin is None or len(key[1]) <= margin):
            margin = len(key[1])
            lines = [re.sub(r"^\s*[|>][-+\d]*\s*(#.*)?$", "", key[3])]
            fields[key[2].lower().replace("_", "-")] = lines
        elif not line.startswith("#"):
            lines.append(line)
    if not fields and block[1].strip():
        return {}, text
    return {name: _unquoted(" ".join(each)) for name, each in fields.items()}, text[block.end() :]


def _unquoted(value: str) -> str:
    value = " ".join(value.split())
    if not (quoted := _QUOTED.fullmatch(value)):
        return value
    if value[0] == "'":
        return quoted[1][1:-1].replace("''", "'").strip()
    try:
        return " ".join(json.loads(quoted[1]).encode(errors="replace").decode().split())
    except ValueError:
        return quoted[1][1:-1].strip()
