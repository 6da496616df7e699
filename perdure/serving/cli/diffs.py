"""A unified diff in colour."""

import re
from collections.abc import Iterator

from rich.text import Text

from perdure.serving.cli.terminal import styled

_FILE = re.compile(r"--- [^\n]{1,4096}\n\+\+\+ .")
_HUNK = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_COLOURS = {"+": "green", "-": "red", "\\": "dim"}


def contains_diff(text: str) -> bool:
    """Whether the text has the two header lines of a file in a unified diff."""
    return _FILE.search(text) is not None


def coloured(text: str) -> Iterator[Text]:
    """A hunk's lines are counted, so that an added line that begins with `++` cannot pass for a header."""
    left = 0
    for line in text.split("\n"):
        if hunk := _HUNK.match(line):
            left = int(hunk[1] or 1) + int(hunk[2] or 1)
            style = "cyan"
        elif left > 0:
            left -= {"+": 1, "-": 1, "\\": 0}.get(line[:1], 2)
            style = _COLOURS.get(line[:1], "")
        else:
            style = "bold" if line.startswith(("--- ", "+++ ")) else ""
        yield styled(line, style)
