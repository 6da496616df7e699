"""Which entries of the surface the user docs show, and so are promised.

An entry is shown if its owner is, and its own name stands in code somewhere in those docs. A common name
such as `id` is therefore pinned wherever it occurs: the rule errs on the side of the user.
"""

import re

from tests.release.surface.compare import owner_of

FOR_CONTRIBUTORS = {"architecture.md", "compatibility.md"}
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
_NAME = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_NAMELESS = re.compile(r"\(?\*+\)?|\.__\w+__")
"""Parts that a program uses without writing their name."""
_DOCUMENTED_AS_A_WHOLE = ("exit ", "a tool", "event ")
"""The docs give these by number or in prose. Events are promised as stored data too."""


def user_docs(root):
    pages = [root / "README.md", *sorted((root / "docs").rglob("*.md"))]
    return [page.read_text("utf-8") for page in pages if page.name not in FOR_CONTRIBUTORS]


def shown(surface, pages):
    """The keys of the entries that these Markdown texts show."""
    code = " ".join(each for page in pages for each in _CODE.findall(page))
    names = set(_NAME.findall(code))
    names |= {part for name in names for part in name.split(".")}
    names |= {name.removeprefix("PERDURE_").lower() for name in names if name.startswith("PERDURE_")}
    # The docs list a route beside the RPC method that it serves.
    routes = {facets["route"] for key, facets in surface.items() if "route" in facets and _name(key) in names}
    values = set(map(repr, names))  # an enum's member is shown by its value
    found = set()
    for key in sorted(surface):  # an owner sorts before its parts
        facets, word = surface[key], key.rpartition(" ")[2]
        if owner_of(key) in surface and owner_of(key) not in found:
            continue
        if word.startswith("/"):
            is_shown = word in code or key.removeprefix("route ").replace("/v1", "", 1) in routes
        elif key.startswith("route "):
            is_shown = True  # the docs refer to /openapi.json for the parts of a route
        else:
            is_shown = _name(key) in names or facets.get("value") in values
        if is_shown or _comes_with_its_owner(key, word, facets):
            found.add(key)
    return found


def _name(key):
    word = key.rpartition(" ")[2]
    if key == word:  # a module's export
        return word.rpartition(".")[2]
    return word.strip("().").rpartition(":")[2]


def _comes_with_its_owner(key, word, facets):
    by_position = any(way.startswith("position ") for way in facets.get("has", ()))
    return (
        facets.get("required")
        or by_position
        or _NAMELESS.fullmatch(word)
        or key.startswith(_DOCUMENTED_AS_A_WHOLE)
        or key in ("setting", "perdure.toml")
    )
