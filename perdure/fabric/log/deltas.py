"""A value as its difference from another, so that what is stored already is not stored again."""

from collections.abc import Sequence
from typing import Any

from perdure.fabric.storage.store import Data

Pieces = list[str | list[int]]
"""A text in parts. Each is new text, or the start and end of a stretch of the old one."""

SHORTEST_STRETCH = 32
"""In characters. Naming a shorter one would save next to nothing."""


def alike(first: Sequence[Any], start: int, second: Sequence[Any], second_start: int) -> int:
    """How many items are equal from those positions on. Whole slices are compared, which is quick."""
    most = min(len(first) - start, len(second) - second_start)
    count = 0
    stride = 1
    while stride and count < most:
        end = min(count + stride, most)
        if first[start + count : start + end] == second[second_start + count : second_start + end]:
            count = end
            stride *= 2
        else:
            stride = (end - count) // 2
    return count


def in_pieces(text: str, old: str) -> Pieces:
    """Stretches are found by how their first line begins, so the work is in proportion to the texts."""
    starts: dict[str, int] = {}
    position = 0
    for line in old.split("\n"):
        starts.setdefault(old[position : position + SHORTEST_STRETCH], position)
        position += len(line) + 1
    pieces: Pieces = []
    position = 0
    covered = 0
    while position < len(text):
        start = starts.get(text[position : position + SHORTEST_STRETCH])
        length = 0 if start is None else alike(text, position, old, start)
        if start is None or length < SHORTEST_STRETCH:
            position = text.find("\n", position) + 1 or len(text)
            continue
        if covered < position:
            pieces.append(text[covered:position])
        pieces.append([start, start + length])
        position += length
        covered = position
    return [*pieces, text[covered:]] if covered < len(text) else pieces


def from_pieces(pieces: Pieces, old: str) -> str:
    return "".join(each if isinstance(each, str) else old[each[0] : each[1]] for each in pieces)


def delta(new: Any, old: Any) -> Data:
    """What `applied` needs, beside `old`, to give `new`."""
    kind = type(new) if type(new) is type(old) else None
    if kind is str:
        return {"text": in_pieces(new, old)}
    if kind is list:
        changed = [
            [index, delta(item, old[index] if index < len(old) else None)]
            for index, item in enumerate(new)
            if index >= len(old) or item != old[index]
        ]
        return {"length": len(new), "items": changed}
    if kind is dict and list(new) == list(old):
        return {"fields": {name: delta(item, old[name]) for name, item in new.items() if item != old[name]}}
    return {"is": new}


def applied(change: Data, old: Any) -> Any:
    if "text" in change:
        return from_pieces(change["text"], old)
    if "items" in change:
        items = [*old, *[None] * (change["length"] - len(old))][: change["length"]]
        for index, inner in change["items"]:
            items[index] = applied(inner, items[index])
        return items
    if "fields" in change:
        return old | {name: applied(inner, old[name]) for name, inner in change["fields"].items()}
    return change["is"]
