"""From values to tagged JSON. Whatever would come back altered is refused, with its place in the value."""

import base64
import json
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, SecretBytes, SecretStr

from perdure.infrastructure.codec import objects
from perdure.infrastructure.codec.objects import Refused
from perdure.infrastructure.codec.unpacking import TAGS, loads
from perdure.kernel.core.decimals import by_value
from perdure.kernel.core.errors import Unstorable
from perdure.kernel.storage.codec import Form, StoredObject, visible

MAX_DEPTH = 100
"""Packing takes a few stack frames for each level, so this stays well within Python's limit of 1,000."""
TOO_DEEP = f"a cycle, or more than {MAX_DEPTH} levels. Flatten it"
# Python refuses to read or write a longer integer in decimal.
LONGEST_INT = 10**4000
_LOWEST_INT = -LONGEST_INT

_SCALARS = frozenset({str, int, float, bool, type(None)})
dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class Mode(Enum):
    """How objects are written."""

    EVENT = auto()
    """As their data, which is how the engine reads its own records. A `StoredObject` stays whole."""
    WHOLE = auto()
    """With their class and all of their state."""
    FLAT = auto()
    """As their data, a `StoredObject` too, which is how format 1 wrote them."""
    DIGEST = auto()
    """As their fields that no default has filled."""
    FLAT_DIGEST = auto()
    """As format 1 digested them. The keys of its runs' effects depend on this, so it must never change."""


_DIGESTS = (Mode.DIGEST, Mode.FLAT_DIGEST)
_FLAT = (Mode.FLAT, Mode.FLAT_DIGEST)
_TAKING_APART = (Mode.WHOLE, Mode.DIGEST)


def canonical(tree: Any) -> str:
    """JSON with sorted keys, for digests and for ordering the members of sets."""
    return json.dumps(tree, sort_keys=True, ensure_ascii=False)


def packed(value: Any, what: str, mode: Mode) -> Any:
    """A value as a tree of JSON types and tags. Raises `Unstorable`, whose text begins with `what`."""
    try:
        return _pack(value, MAX_DEPTH, mode)
    except Refused as refusal:
        where = f" at {refusal.path[:200]}" if refusal.path else ""
        raise Unstorable(f"{what} cannot be stored: it has{where} {refusal.why}.") from None


def _pack(value: Any, depth: int, mode: Mode) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        if kind is float and not math.isfinite(value):
            return {"$float": repr(value)}
        return {"$int": hex(value)} if kind is int and not _LOWEST_INT < value < LONGEST_INT else value
    if not depth:
        raise Refused(TOO_DEEP)
    if kind is dict:
        return _pack_dict(value, depth - 1, mode)
    if kind is list:
        return _pack_items(value, depth - 1, mode)
    if kind in TAGS:  # a block goes back to a provider, so it holds data only
        inside = Mode.FLAT_DIGEST if mode in _DIGESTS else Mode.FLAT
        return {TAGS[kind]: _pack_dict(objects.fields(value, skip_defaults=True), depth - 1, inside)}
    if kind is StoredObject:
        if mode in _FLAT:
            return _pack(value.view, depth, mode)
        return _pack_object(value, depth, mode)
    if (native := objects.native(value)) is not value:
        return _pack(native, depth, mode)
    if mode in _TAKING_APART and (stored := objects.taken_apart(value, with_view=mode is Mode.WHOLE)):
        return _pack_object(stored, depth, mode)
    return _pack_flat(value, depth - 1, mode)


def _pack_items(items: Iterable[Any], depth: int, mode: Mode) -> list[Any]:
    packed: list[Any] = []
    try:
        for item in items:
            packed.append(_pack(item, depth, mode))
    except Refused as refusal:
        refusal.path = f"[{len(packed)}]{refusal.path}"
        raise
    return packed


def _pack_dict(value: Mapping[Any, Any], depth: int, mode: Mode) -> Any:
    packed = value.copy() if type(value) is dict else dict(value.items())
    text_keys = True
    try:
        for key, item in packed.items():
            if type(key) is not str:
                text_keys = False
            # Strings and small integers are most values and need no change, so they skip the call.
            if (kind := type(item)) is str or (kind is int and 0 <= item < 1_000_000):
                continue
            if kind is dict and depth:
                packed[key] = _pack_dict(item, depth - 1, mode)
            else:
                packed[key] = _pack(item, depth, mode)
    except Refused as refusal:
        refusal.path = f"[{key!r}]{refusal.path}"
        raise
    if text_keys and not (len(packed) == 1 and key.startswith("$")):
        return packed
    pairs = list(zip(_pack_keys(packed, depth, mode), packed.values(), strict=True))
    return {"$dict": sorted(pairs, key=canonical) if mode in _DIGESTS else pairs}


def _pack_keys(keys: Collection[Any], depth: int, mode: Mode) -> list[Any]:
    packed = [_pack(key, depth, mode) for key in keys]
    seen = set()
    for key, restored in zip(keys, visible(loads(dumps(packed))), strict=True):
        try:
            hash(restored)
        except TypeError:
            raise Refused(f"a {type(key).__name__} as a key or in a set. Use a list") from None
        if restored in seen:
            raise Refused(f"a {type(key).__name__} key that would merge with another. Use keys of one type")
        seen.add(restored)
    return packed


def _pack_object(stored: StoredObject, depth: int, mode: Mode) -> Any:
    if mode is Mode.DIGEST:
        if stored.form is not Form.FIELDS:
            return _pack(stored.state, depth, mode)
        filled = (*stored.defaulted, *stored.generated)
        given = {name: item for name, item in stored.state.items() if name not in filled}
        return _pack({**given, **stored.extra}, depth, mode)
    state = _pack(stored.state, depth, Mode.WHOLE)
    parts = {"form": stored.form.value, "classes": list(stored.classes), "state": state}
    # Most objects show just their state, and need not be written twice.
    if stored.view is not stored.state:
        view = _pack(stored.view, depth, Mode.FLAT)
        if view != _view_of(state):
            parts["view"] = view
    for name, attributes in (("extra", stored.extra), ("private", stored.private)):
        if attributes:
            parts[name] = _pack(attributes, depth, Mode.WHOLE)
    for name in ("unset", "defaulted", "generated"):
        if names := getattr(stored, name):
            parts[name] = list(names)
    return {"$object": parts}


def _view_of(tree: Any) -> Any:
    """What `visible` does to decoded data, for data that is still packed."""
    if type(tree) is dict:
        if len(tree) == 1 and (parts := tree.get("$object")):
            return parts["view"] if "view" in parts else _view_of(parts["state"])
        return {key: _view_of(item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_view_of, tree))
    return tree


def _pack_flat(value: Any, depth: int, mode: Mode) -> Any:
    digesting = mode in _DIGESTS
    if isinstance(value, Enum):
        return _pack(value.value, depth, mode)
    if hasattr(type(value), "__dataclass_fields__"):
        return _pack_dict(objects.fields(value, skip_defaults=digesting), depth, mode)
    if isinstance(value, BaseModel):
        return _pack(objects.dump(value, round_trip=True, exclude_defaults=digesting), depth, mode)
    if isinstance(value, Mapping):
        return _pack_dict(value, depth, mode)
    if isinstance(value, list | deque | tuple):
        items = _pack_items(value, depth, mode)
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, set | frozenset):
        items = sorted(_pack_keys(value, depth, mode), key=canonical)
        return {"$set" if isinstance(value, set) else "$frozenset": items}
    if isinstance(value, SecretStr | SecretBytes):
        return {"$secret": _pack(value.get_secret_value(), depth, mode)}
    if mode is Mode.DIGEST and isinstance(value, Decimal):
        return _pack_scalar(by_value(value))
    return _pack_scalar(value)


def _pack_scalar(value: Any) -> Any:
    match value:
        case bytes() | bytearray():
            return {"$bytes": base64.b64encode(value).decode()}
        case datetime() | timedelta() if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            raise Refused(f"a {type(value).__name__} with nanoseconds. Round it to microseconds")
        case datetime():
            zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
            return {"$datetime": [value.isoformat(), zone, value.fold]}
        case time() if value.fold or (value.tzinfo and value.utcoffset() is None):
            raise Refused("a time whose zone or fold means nothing without a date. Use a datetime")
        case date() | time():
            return {"$date" if isinstance(value, date) else "$time": value.isoformat()}
        case timedelta():
            return {"$timedelta": [value.days, value.seconds, value.microseconds]}
        case Decimal() | UUID():
            return {"$decimal" if isinstance(value, Decimal) else "$uuid": str(value)}
        case str():
            return str.__str__(value)
        case int() | float():
            return _pack(int(value) if isinstance(value, int) else float(value), 1, Mode.FLAT)
    if isinstance(value, objects.TEXTUAL):
        return objects.text(value)
    raise Refused(f"a value of type {type(value).__name__}. Use JSON types, dataclasses or pydantic models")
