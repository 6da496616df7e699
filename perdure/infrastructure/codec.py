"""JSON that gives back what went in.

What JSON lacks is written as an object with one key from a closed list, such as `{"$bytes": "AA=="}`.
Nothing stored names a class, so reading cannot import or run anything.
"""

import base64
import dataclasses
import hashlib
import json
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from perdure.kernel.core.content import File, Image, Origin, ProviderPart, Reasoning, Text, ToolUse
from perdure.kernel.core.errors import Unstorable

MAX_DEPTH = 100
# Python refuses to read or write a longer integer in decimal.
_LONGEST_INT = 10**4000
_LOWEST_INT = -_LONGEST_INT

_BLOCKS: dict[type[Any], str] = {
    Text: "text",
    Image: "image",
    File: "file",
    Reasoning: "reasoning",
    ProviderPart: "provider_part",
    ToolUse: "tool_use",
    Origin: "origin",
}
_TAGS = {kind: f"${name}" for kind, name in _BLOCKS.items()}
# An annotation restores these from their text.
_TEXTUAL = (PurePath, AnyUrl, Fraction, complex, IPv4Address, IPv6Address, IPv4Network, IPv6Network)

_SCALARS = frozenset({str, int, float, bool, type(None)})
_NESTED = frozenset({dict, list, tuple})
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class _Refused(Exception):
    def __init__(self, why: str) -> None:
        self.why, self.path = why, ""


class JsonCodec:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def encode(self, value: Any, what: str = "The value") -> bytes:
        return self._written(_packed(value, what, canonical=False), what)

    def round_trip(self, value: Any, what: str = "The value") -> tuple[bytes, Any]:
        data = self._written(packed := _packed(value, what, canonical=False), what)
        return data, _restored(packed) if b'"$' in data else packed

    def _written(self, packed: Any, what: str) -> bytes:
        data = written(packed)
        if len(data) > self._max_bytes:
            raise Unstorable(
                f"{what} takes {len(data):,} bytes, and the limit is {self._max_bytes:,}. "
                "Store it elsewhere and pass a reference, or raise the setting max_value_bytes."
            )
        return data

    def decode(self, data: bytes) -> Any:
        return _loads(data.decode("utf-8", "surrogatepass"))

    def digest(self, value: Any) -> str:
        text = _canonical(_packed(value, "The value", canonical=True))
        return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()

    def plain(self, value: Any) -> Any:
        return _plain(value)


def written(plain: Any) -> bytes:
    """Plain data as JSON."""
    try:
        return to_json(plain)
    except ValueError:  # the same JSON, more slowly, for lone surrogates and the deepest values
        # Escaping surrogates instead would merge a lone pair into one character.
        return _dumps(plain).encode("utf-8", "surrogatepass")


def _canonical(packed: Any) -> str:
    return json.dumps(packed, sort_keys=True, ensure_ascii=False)


def _packed(value: Any, what: str, *, canonical: bool) -> Any:
    try:
        return _pack(value, MAX_DEPTH, canonical)
    except _Refused as refusal:
        where = f" at {refusal.path[:200]}" if refusal.path else ""
        raise Unstorable(f"{what} cannot be stored: it has{where} {refusal.why}.") from None


def _pack(value: Any, depth: int, canonical: bool) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        if kind is float and not math.isfinite(value):
            return {"$float": repr(value)}
        return {"$int": hex(value)} if kind is int and not _LOWEST_INT < value < _LONGEST_INT else value
    if not depth:
        raise _Refused(f"a cycle, or more than {MAX_DEPTH} levels. Flatten it")
    if kind is dict:
        return _pack_dict(value, depth - 1, canonical)
    if kind is list:
        return _pack_items(value, depth - 1, canonical)
    if kind in _TAGS:
        return {_TAGS[kind]: _pack_dict(_fields(value, skip_defaults=True), depth - 1, canonical)}
    return _pack_other(value, depth - 1, canonical)


def _pack_items(items: Iterable[Any], depth: int, canonical: bool) -> list[Any]:
    packed: list[Any] = []
    try:
        for item in items:
            packed.append(_pack(item, depth, canonical))
    except _Refused as refusal:
        refusal.path = f"[{len(packed)}]{refusal.path}"
        raise
    return packed


def _pack_dict(value: Mapping[Any, Any], depth: int, canonical: bool) -> Any:
    packed = value.copy() if type(value) is dict else dict(value.items())
    text_keys = True
    try:
        for key, item in packed.items():
            if type(key) is not str:
                text_keys = False
            # The commonest values are as they will be written, and are worth sparing a call.
            if (kind := type(item)) is str or (kind is int and 0 <= item < 1_000_000):
                continue
            if kind is dict and depth:
                packed[key] = _pack_dict(item, depth - 1, canonical)
            else:
                packed[key] = _pack(item, depth, canonical)
    except _Refused as refusal:
        refusal.path = f"[{key!r}]{refusal.path}"
        raise
    if text_keys and not (len(packed) == 1 and key.startswith("$")):
        return packed
    pairs = list(zip(_pack_keys(packed, depth, canonical), packed.values(), strict=True))
    return {"$dict": sorted(pairs, key=_canonical) if canonical else pairs}


def _pack_keys(keys: Collection[Any], depth: int, canonical: bool) -> list[Any]:
    packed = [_pack(key, depth, canonical) for key in keys]
    seen = set()
    for key, restored in zip(keys, _loads(_dumps(packed)), strict=True):
        try:
            hash(restored)
        except TypeError:
            raise _Refused(f"a {type(key).__name__} as a key or in a set. Use a list") from None
        if restored in seen:
            raise _Refused(f"a {type(key).__name__} key that would merge with another. Use keys of one type")
        seen.add(restored)
    return packed


def _pack_other(value: Any, depth: int, canonical: bool) -> Any:
    if hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Enum):
        return _pack_dict(_fields(value, skip_defaults=canonical), depth, canonical)
    if isinstance(value, Enum):
        return _pack(value.value, depth, canonical)
    if isinstance(value, BaseModel):
        try:
            fields = value.model_dump(round_trip=True, exclude_defaults=canonical, warnings=False)
        except (PydanticSerializationError, ValueError, TypeError) as error:
            raise _Refused(f"a {type(value).__name__} that pydantic cannot dump ({error})") from None
        return _pack(fields, depth, canonical)
    if isinstance(value, Mapping):
        return _pack_dict(value, depth, canonical)
    if isinstance(value, list | deque | tuple):
        items = _pack_items(value, depth, canonical)
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, set | frozenset):
        items = sorted(_pack_keys(value, depth, canonical), key=_canonical)
        return {"$set" if isinstance(value, set) else "$frozenset": items}
    if isinstance(value, SecretStr | SecretBytes):
        return {"$secret": _pack(value.get_secret_value(), depth, canonical)}
    return _pack_scalar(value)


def _pack_scalar(value: Any) -> Any:
    match value:
        case bytes() | bytearray():
            return {"$bytes": base64.b64encode(value).decode()}
        case datetime():
            zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
            return {"$datetime": [value.isoformat(), zone, value.fold]}
        case time() if value.fold or (value.tzinfo and value.utcoffset() is None):
            raise _Refused("a time whose zone or fold means nothing without a date. Use a datetime")
        case date() | time():
            return {"$date" if isinstance(value, date) else "$time": value.isoformat()}
        case timedelta():
            return {"$timedelta": [value.days, value.seconds, value.microseconds]}
        case Decimal() | UUID():
            return {"$decimal" if isinstance(value, Decimal) else "$uuid": str(value)}
        case str():
            return str.__str__(value)
        case int() | float():
            return _pack(int(value) if isinstance(value, int) else float(value), 1, False)
    if isinstance(value, _TEXTUAL):
        return str(value)
    raise _Refused(f"a value of type {type(value).__name__}. Use JSON types, dataclasses or pydantic models")


def _fields(value: Any, *, skip_defaults: bool) -> dict[str, Any]:
    fields = {}
    for name, default, factory in _layout(value.__class__):
        item = getattr(value, name)
        if not (skip_defaults and item == (default if factory is None else factory())):
            fields[name] = item
    return fields


@lru_cache(maxsize=4096)
def _layout(kind: Any) -> list[tuple[str, Any, Any]]:
    """Each field's name, default and default factory."""
    return [
        (each.name, each.default, each.default_factory if callable(each.default_factory) else None)
        for each in dataclasses.fields(kind)
    ]


def _datetime(parts: list[Any]) -> datetime:
    moment = datetime.fromisoformat(parts[0])
    return moment.replace(tzinfo=ZoneInfo(parts[1]) if parts[1] else moment.tzinfo, fold=parts[2])


def _block(kind: type[Any]) -> Callable[[dict[str, Any]], Any]:
    known = {field.name for field in dataclasses.fields(kind)}
    return lambda fields: kind(
        **(fields if known.issuperset(fields) else {name: fields[name] for name in known & fields.keys()})
    )


_READERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$bytes": base64.b64decode,
    "$dict": dict,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$secret": lambda secret: SecretStr(secret) if isinstance(secret, str) else SecretBytes(secret),
    "$datetime": _datetime,
    "$date": date.fromisoformat,
    "$time": time.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$decimal": Decimal,
    "$uuid": UUID,
    **{tag: _block(kind) for kind, tag in _TAGS.items()},
}


def _unpack(fields: dict[str, Any]) -> Any:
    if len(fields) == 1:
        [key] = fields
        if key in _READERS:
            return _READERS[key](fields[key])
    return fields


def _restored(packed: Any) -> Any:
    """What decoding its JSON would give. It uses `packed` up."""
    kind = type(packed)
    if kind is dict:
        for key, item in packed.items():
            if type(item) in _NESTED:
                packed[key] = _restored(item)
        return _unpack(packed) if len(packed) == 1 else packed
    return list(map(_restored, packed)) if kind in _NESTED else packed


_loads = json.JSONDecoder(object_hook=_unpack).decode


def _plain(value: Any) -> Any:
    match value:
        case Enum():
            return _plain(value.value)
        case None | bool() | str():
            return value
        case int():
            return value if _LOWEST_INT < value < _LONGEST_INT else hex(value)
        case float():
            return value if math.isfinite(value) else repr(value)
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case Mapping():
            return {str(_plain(key)): _plain(item) for key, item in value.items()}
        case list() | tuple() | deque():
            return [_plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(_plain, value), key=_canonical)
        case BaseModel():
            return _plain(value.model_dump(warnings=False))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = _plain(_fields(value, skip_defaults=False))
        return {"type": _BLOCKS[type(value)], **fields} if type(value) in _BLOCKS else fields
    return to_jsonable_python(value, fallback=str)
