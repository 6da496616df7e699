"""Digests of the data in a run's deps, which show whether a field has changed and not what it holds.

Deps mix two things. Data, such as a cart, is what a later step may decide by. A client, a pool or a logger
changes with every use, and a new one does as well. So a client counts only as being the same object.
"""

import hashlib
import inspect
import os
import sys
import weakref
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import lru_cache
from itertools import count, islice
from numbers import Number
from pathlib import PurePath
from types import MemberDescriptorType, NoneType, SimpleNamespace
from typing import Any
from uuid import UUID, uuid4

from pydantic import BaseModel

from perdure.fabric.engine.strict.own_code import is_library

MAX_VALUES = 10_000
"""Of each field, nearest first. They are read before and after every call, on the worker's event loop."""
LONG_TEXT = 200
"""A longer text counts by its checksum, as its `repr` would hold up the worker far longer."""
MAX_KEYS = 100
"""Deps that are a larger dict are taken as one field."""
WHOLE = ""
"""The name of the one field of deps that have no others, such as a list."""

_SCALARS = (NoneType, str, bytes, bytearray, Number, date, time, timedelta, Enum, UUID, PurePath)
_COLLECTIONS = (dict, list, tuple, set, frozenset, deque)
_INTERPRETER = uuid4().hex
_COUNTER = count()
_SERIALS: dict[int, int] = {}
"""By the `id` of each living object that has been given one."""


def field_digests(deps: Any) -> dict[str, str]:
    """By the name of each field that can hold data."""
    kind: Any = type(deps)
    fields: dict[Any, Any] = {}
    if issubclass(kind, dict) and len(deps) <= MAX_KEYS:
        fields = {key: each for key, each in list(deps.items()) if not str(key).startswith("_")}
    elif issubclass(kind, _COLLECTIONS):
        fields = {WHOLE: deps}
    elif _is_record(kind) or _is_users(kind):
        fields = _fields(deps)
    return {str(name): _digest_of(each) for name, each in fields.items()}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def identity(value: object) -> str:
    """No other object has it, in any process.

    An `id` is not enough, as a replay's new client is likely to be put where the lost one was. Only an object
    whose end cannot be noticed, such as a dict, may pass its identity on.
    """
    place = id(value)
    if place not in _SERIALS:
        with suppress(TypeError):
            weakref.finalize(value, _SERIALS.pop, place, None)
            _SERIALS[place] = next(_COUNTER)
    return f"{_INTERPRETER}:{os.getpid()}:{place}:{_SERIALS.get(place)}"


def _digest_of(field: Any) -> str:
    described: list[str] = []
    seen: set[int] = set()
    values = [field]
    for value in values:  # which grows
        kind: Any = type(value)  # `isinstance` would make a lazy proxy load its object
        if issubclass(kind, _SCALARS):
            described.append(_scalar(value))
        elif id(value) in seen:
            described.append("again")
        elif issubclass(kind, _COLLECTIONS):
            seen.add(id(value))
            described.append(f"{kind.__name__} of {len(value)}")
            values += _items(value, max(0, MAX_VALUES - len(values)))
        elif _is_client(kind):
            described.append(identity(value))
        else:
            seen.add(id(value))
            fields = _fields(value)
            described.append(f"{kind.__name__} with {list(fields)}")
            values += _items(list(fields.values()), max(0, MAX_VALUES - len(values)))
    return digest("\n".join(described))


def _scalar(value: Any) -> str:
    if isinstance(value, str | bytes | bytearray) and len(value) > LONG_TEXT:
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return f"{len(data)} bytes with {zlib.crc32(data)}"
    return hex(value) if type(value) is int else repr(value)  # `repr` refuses a huge int


def _items(collection: Any, most: int) -> list[Any]:
    """Each copy is made in one step, as a tool's thread may be changing the collection."""
    items = list(islice(collection, most))
    if isinstance(collection, dict):
        return items + list(islice(collection.values(), most))
    if isinstance(collection, set | frozenset):  # whose order differs between processes
        return sorted(items, key=lambda each: repr(each) if issubclass(type(each), _SCALARS) else "")
    return items


def _fields(value: Any) -> dict[str, Any]:
    """Its public attributes, without what it only caches or counts."""
    kind: Any = type(value)
    fields = {name: getattr(value, name, None) for name in _slots(kind)}
    fields |= getattr(value, "__dict__", {})
    if issubclass(kind, BaseModel):
        fields |= value.model_extra or {}
    may_count = not _is_record(kind)
    return {
        name: each
        for name, each in fields.items()
        if not name.startswith("_")
        and name not in _loaded_on_use(kind)
        and not (may_count and type(each) in (int, float))
    }


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    return [name for name, each in _members(kind) if isinstance(each, MemberDescriptorType)]


@lru_cache(maxsize=1024)
def _loaded_on_use(kind: type) -> set[str]:
    """The attributes that merely reading may fill, as with a `cached_property` or an ORM's column."""
    return {name for name, each in _members(kind) if hasattr(type(each), "__get__")} - set(_slots(kind))


@lru_cache(maxsize=1024)
def _is_client(kind: type) -> bool:
    has_async_method = any(inspect.iscoroutinefunction(each) for _, each in _members(kind))
    return has_async_method or not (_is_record(kind) or _is_users(kind))


@lru_cache(maxsize=1024)
def _is_record(kind: type) -> bool:
    """Whether the class is there to hold values."""
    if is_dataclass(kind) or issubclass(kind, BaseModel | SimpleNamespace):
        return True
    return _is_users(kind) and not any(inspect.isfunction(each) for _, each in _members(kind))


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__":  # which has no file in a notebook
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not is_library(file) if file else kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _members(kind: type) -> list[tuple[str, Any]]:
    """The public attributes of the class and its bases."""
    return [each for base in kind.__mro__ for each in vars(base).items() if not each[0].startswith("_")]
