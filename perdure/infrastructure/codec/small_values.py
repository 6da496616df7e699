"""Packs plain data that is plainly small, which nearly every event is, without measuring it first.

Measuring each event would add a tenth to the cost of a step. Here a container shares its room equally among
its items, so the whole is small if each part fits its share, and nothing has to be added up. At anything else
this gives up, and `measuring` and `packing` do the work. What it does pack, it packs exactly as they would.
"""

from math import isfinite
from typing import Any

from perdure.infrastructure.codec.objects import fields
from perdure.infrastructure.codec.unpacking import TAGS
from perdure.kernel.core.usage import Usage

ROOM = 2**24
"""In characters. A value of this size can be written, and then refused, without harm."""

_LEAST_SHARE = 256
"""So giving up wastes the work of 65,536 items at most, and no value gets deeper than 16 levels."""
_MOST_ITEMS = ROOM // _LEAST_SHARE

_LONG_INT = 10**18


class NotSmall(Exception):
    """The value may be large, or is not plain data."""


def packed_small(value: Any, room: int, whole: bool) -> Any:
    """`whole` says that objects are to keep their classes. Raises `NotSmall`."""
    kind = type(value)
    if kind is dict and len(value) <= _MOST_ITEMS:
        return _pack_dict(value.copy(), room, whole)
    if kind is list:
        share = room // (len(value) + 1)
        if share >= _LEAST_SHARE:
            return [packed_small(item, share, whole) for item in value]
    elif kind in TAGS:
        return {TAGS[kind]: _pack_dict(fields(value, skip_defaults=True), room, whole)}
    elif kind is Usage and not whole:  # each reply of a model has one
        return _pack_dict(fields(value, skip_defaults=False), room, whole)
    elif (
        value is None
        or kind is bool
        or (kind is str and len(value) <= room)
        or (kind is int and -_LONG_INT < value < _LONG_INT)
        or (kind is float and isfinite(value))
    ):
        return value
    raise NotSmall


def _pack_dict(copy: dict[Any, Any], room: int, whole: bool) -> dict[str, Any]:
    share = room // (len(copy) + 1)
    if share < _LEAST_SHARE:
        raise NotSmall
    for key, item in copy.items():
        if type(key) is not str or len(key) > share:
            raise NotSmall
        # Strings and numbers are most values and need no change, so they skip the call.
        kind = type(item)
        if kind is str:
            if len(item) > share:
                raise NotSmall
        elif kind is dict and len(item) <= _MOST_ITEMS:
            copy[key] = _pack_dict(item.copy(), share, whole)
        elif not ((kind is int and 0 <= item < _LONG_INT) or (kind is float and isfinite(item))):
            copy[key] = packed_small(item, share, whole)
    if len(copy) == 1 and key.startswith("$"):  # it would pass for a tag
        raise NotSmall
    return copy
