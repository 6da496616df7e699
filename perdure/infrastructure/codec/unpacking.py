"""From tagged JSON back to values."""

import base64
import dataclasses
import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import SecretBytes, SecretStr

from perdure.kernel.core.content import File, Image, Origin, ProviderPart, Reasoning, Text, ToolUse
from perdure.kernel.storage.codec import Form, StoredObject, visible

BLOCKS: dict[type[Any], str] = {
    Text: "text",
    Image: "image",
    File: "file",
    Reasoning: "reasoning",
    ProviderPart: "provider_part",
    ToolUse: "tool_use",
    Origin: "origin",
}
TAGS = {kind: f"${name}" for kind, name in BLOCKS.items()}
_NESTED = frozenset({dict, list, tuple})


def _object(parts: dict[str, Any]) -> StoredObject:
    return StoredObject(
        Form(parts["form"]),
        parts["state"],
        parts["view"] if "view" in parts else visible(parts["state"]),
        tuple(parts.get("classes", ())),
        parts.get("extra", {}),
        parts.get("private", {}),
        tuple(parts.get("unset", ())),
        tuple(parts.get("defaulted", ())),
        tuple(parts.get("generated", ())),
    )


def _datetime(parts: list[Any]) -> datetime:
    moment = datetime.fromisoformat(parts[0])
    return moment.replace(tzinfo=ZoneInfo(parts[1]) if parts[1] else moment.tzinfo, fold=parts[2])


def _block(kind: type[Any]) -> Callable[[dict[str, Any]], Any]:
    """A reader for one kind of content block. It ignores fields that a newer version has added."""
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
    "$object": _object,
    **{tag: _block(kind) for kind, tag in TAGS.items()},
}


def _unpack(fields: dict[str, Any]) -> Any:
    if len(fields) == 1:
        [key] = fields
        if key in _READERS:
            return _READERS[key](fields[key])
    return fields


def unpacked(packed: Any) -> Any:
    """What decoding its JSON would give. This changes `packed` in place."""
    kind = type(packed)
    if kind is dict:
        for key, item in packed.items():
            if type(item) in _NESTED:
                packed[key] = unpacked(item)
        return _unpack(packed) if len(packed) == 1 else packed
    return list(map(unpacked, packed)) if kind in _NESTED else packed


loads = json.JSONDecoder(object_hook=_unpack).decode
