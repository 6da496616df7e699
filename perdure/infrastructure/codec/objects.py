"""Taking users' objects apart, into the state that rebuilds them and the view that may be shown.

The state is read from the object's attributes, so no serializer changes it and no field is missing.
The view is what pydantic dumps: with computed fields and serializers, without excluded fields.
"""

import dataclasses
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, PydanticUserError, RootModel, SecretBytes, SecretStr, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError

from perdure.kernel.core.decimals import Rounded
from perdure.kernel.storage.codec import Form, StoredObject, class_name

TEXTUAL = (
    PurePath,
    AnyUrl,
    Fraction,
    complex,
    IPv4Address,
    IPv6Address,
    IPv4Network,
    IPv6Network,
    re.Pattern,
)
_COLLECTIONS = (OrderedDict, Counter, deque)
_MUTABLE = (list, dict, set, deque)
_BUILT_IN = (str, int, float, bytes, tuple, list, dict, set, frozenset)
_LIBRARIES = ("builtins", "abc", "enum", "typing", "pydantic.main", "pydantic.root_model")
"""Modules whose classes are bases of nearly everything, and so are left out of a stored class's bases."""


_CACHED_CLASSES = 4096
"""More than a program defines. The bound is for one that makes classes as it runs."""


class Refused(Exception):
    """A value cannot be stored. Each container that this passes through adds its own key to `path`."""

    def __init__(self, why: str) -> None:
        self.why = why
        self.path = ""


def native(value: Any) -> Any:
    """numpy's scalars and pandas' missing values as Python's own. Anything else is given back."""
    kind = type(value)
    if kind is Rounded:  # nothing has taken it for a `Decimal`
        return float(value)
    if isinstance(value, datetime):
        return None if kind is not datetime and value.isoformat() == "NaT" else value
    if kind.__name__ == "NAType" and kind.__module__.startswith("pandas"):
        return None
    if kind.__module__ != "numpy" or getattr(value, "shape", None) != ():
        return value
    item = value.item()
    if value.dtype.kind in "mM" and isinstance(item, int):  # finer than a microsecond
        rounded = value.astype(f"{value.dtype.kind}8[us]")
        return rounded.item() if rounded == value else value
    return value if type(item) is kind else item


def taken_apart(value: Any, *, with_view: bool) -> StoredObject | None:
    """An object's class, state and view, or None if it needs no class to be rebuilt.

    The parts are not yet packed.
    """
    kind: type = type(value)
    if isinstance(value, Enum):
        return StoredObject(Form.VALUE, value.value, value.value, _classes(kind))
    if isinstance(value, BaseModel):
        return _model(value, view(value) if with_view else None)
    if dataclasses.is_dataclass(kind):
        state = fields(value, skip_defaults=False)
        defaults = {name: _samples(kind).get(name, default) for name, default, _ in _layout(kind)}
        generated = tuple(name for name in state if _looks_generated(kind, name, state[name]))
        return StoredObject(
            Form.FIELDS,
            state,
            view(value) if with_view and _serializer(kind) else state,
            _classes(kind),
            private=_other_attributes(value, state),
            defaulted=tuple(name for name in state if (state[name] == defaults[name]) is True),
            generated=generated,
        )
    if isinstance(value, TEXTUAL):
        return StoredObject(Form.TEXT, text(value), text(value), _classes(kind))
    if isinstance(value, _COLLECTIONS) or (isinstance(value, _BUILT_IN) and kind.__module__ != "collections"):
        if kind in _BUILT_IN:
            return None
        contents = _contents(value)
        bound = {"maxlen": value.maxlen} if isinstance(value, deque) and value.maxlen is not None else {}
        return StoredObject(
            Form.VALUE, contents, contents, _classes(kind), bound, _other_attributes(value, {})
        )
    return None


def _contents(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, dict):
        return dict(value.items())
    return next((base for base in _BUILT_IN if isinstance(value, base)), list)(value)


def text(value: Any) -> str:
    if not isinstance(value, re.Pattern):
        return str(value)
    if not isinstance(value.pattern, str) or re.compile(value.pattern) != value:
        raise Refused("a pattern with flags, or of bytes. Write the flags inside it, as in (?i)")
    return value.pattern


def _model(model: BaseModel, shown: Any) -> StoredObject:
    declared = type(model).__pydantic_fields__
    state = {name: item for name, item in vars(model).items() if name in declared}
    unset = tuple(name for name in state if name not in model.model_fields_set)
    is_root = isinstance(model, RootModel)
    return StoredObject(
        Form.VALUE if is_root else Form.FIELDS,
        state["root"] if is_root else state,
        shown,
        _classes(type(model)),
        model.__pydantic_extra__ or {},
        {**(model.__pydantic_private__ or {}), **_other_attributes(model, state)},
        unset,
        defaulted=tuple(name for name in state if _is_at_default(state[name], declared[name])),
        generated=tuple(name for name in unset if _is_generated(state[name], declared[name])),
    )


def _is_at_default(item: Any, field: FieldInfo) -> bool:
    if field.default_factory is None:
        return (item == field.default) is True
    if not isinstance(item, _MUTABLE) or item or field.default_factory_takes_validated_data:
        return False
    return bool(field.get_default(call_default_factory=True) == item)


def _is_generated(item: Any, field: FieldInfo) -> bool:
    """Whether a field that was not given holds what its default factory made, such as a new id.

    A mutable value does not count, since it may have been changed in place.
    """
    if field.default_factory is None or isinstance(item, _MUTABLE):
        return False
    if isinstance(item, BaseModel) or dataclasses.is_dataclass(item):
        inner = taken_apart(item, with_view=False)
        assert inner is not None
        return (
            inner.form is Form.FIELDS
            and not inner.extra
            and {*inner.defaulted, *inner.generated} == inner.state.keys()
        )
    return True


def _looks_generated(kind: type, name: str, item: Any) -> bool:
    """A dataclass does not say which fields it was given, so a value is compared with a sample."""
    samples = _samples(kind)
    if name not in samples or type(item) is not type(samples[name]):
        return False
    if isinstance(item, str | bytes):
        return len(item) == len(samples[name])
    return isinstance(item, UUID | date | float)


@lru_cache(maxsize=_CACHED_CLASSES)
def _samples(kind: type) -> dict[str, Any]:
    """One value from each default factory of a dataclass. A factory may count, so it is called once."""
    return {name: factory() for name, _, factory in _layout(kind) if factory}


def _other_attributes(value: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that are not fields, such as `__post_init__` sets. Cached properties are left out."""
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in known
        and not name.startswith("__")
        and not isinstance(getattr(type(value), name, None), cached_property)
    }


def written_attributes(value: Any, *, whole: bool) -> list[Any]:
    """What is written of a model or a dataclass. Unless it is kept `whole`, that is only what it shows."""
    if isinstance(value, BaseModel):
        declared = type(value).__pydantic_fields__
        state = {
            name: item
            for name, item in vars(value).items()
            if name in declared and (whole or not declared[name].exclude)
        }
        written = [*state.values(), *(value.__pydantic_extra__ or {}).items()]
        if whole:
            written += (value.__pydantic_private__ or {}).values()
    else:
        state = fields(value, skip_defaults=False)
        written = [*state.values()]
    if whole:
        written += _other_attributes(value, state).values()
    return written


@lru_cache(maxsize=_CACHED_CLASSES)
def _classes(kind: type) -> tuple[str, ...]:
    bases = [base for base in kind.__mro__[1:] if base.__module__ not in _LIBRARIES]
    return tuple(map(class_name, [kind, *bases]))


def view(value: Any) -> Any:
    """What may be shown of a model or a dataclass."""
    kind: type = type(value)
    if not (isinstance(value, BaseModel) or _serializer(kind)):
        return fields(value, skip_defaults=False)
    shown = dump(value)
    secrets = {secret.get_secret_value(): secret for secret in _secrets(value, set())}
    return _masked(shown, secrets) if secrets else shown


def dump(value: Any, **options: bool) -> Any:
    kind: type = type(value)
    try:
        if isinstance(value, BaseModel):
            return value.model_dump(warnings=False, **options)  # type: ignore[arg-type]
        return _serializer(kind).dump_python(value, warnings=False, **options)
    except (PydanticSerializationError, ValueError, TypeError) as error:
        raise Refused(f"a {kind.__name__} that pydantic cannot dump ({error})") from None
    except Exception as error:  # a computed field raised it
        raise Refused(f"a {kind.__name__} whose computed field raises {type(error).__name__}") from None


@lru_cache(maxsize=_CACHED_CLASSES)
def _serializer(kind: type) -> Any:
    """The `TypeAdapter` of a dataclass that tells pydantic how to show it, or None for a plain one."""
    annotated = any(
        "Annotated[" in str(each.type) or isinstance(each.default, FieldInfo)
        for each in dataclasses.fields(kind)
    )
    decorated = any(type(each).__module__.startswith("pydantic") for each in vars(kind).values())
    if not (annotated or decorated or hasattr(kind, "__pydantic_serializer__")):
        return None
    try:
        return TypeAdapter(kind)
    except PydanticUserError:
        return None


def _secrets(value: Any, seen: set[int]) -> Iterator[SecretStr | SecretBytes]:
    if isinstance(value, str | int | float | None) or id(value) in seen:
        return
    seen.add(id(value))
    inside: Any = ()
    if isinstance(value, SecretStr | SecretBytes):
        yield value
    elif isinstance(value, BaseModel):
        inside = vars(value).values()
    elif dataclasses.is_dataclass(type(value)):
        inside = fields(value, skip_defaults=False).values()
    elif isinstance(value, dict | list | tuple | set | frozenset):
        inside = value.values() if isinstance(value, dict) else value
    for item in inside:
        yield from _secrets(item, seen)


def _masked(shown: Any, secrets: Mapping[Any, Any]) -> Any:
    """Mask secrets again in a dump. A serializer may have unwrapped one, to send it to its service."""
    if isinstance(shown, str | bytes):
        return secrets.get(shown, shown) if shown else shown
    if isinstance(shown, dict):
        return {key: _masked(item, secrets) for key, item in shown.items()}
    if type(shown) in (list, tuple):
        return type(shown)(_masked(item, secrets) for item in shown)
    return shown


def fields(value: Any, *, skip_defaults: bool) -> dict[str, Any]:
    """A dataclass's fields, by name."""
    found = {}
    for name, default, factory in _layout(value.__class__):
        item = getattr(value, name)
        if not (skip_defaults and (item == (default if factory is None else factory())) is True):
            found[name] = item
    return found


@lru_cache(maxsize=_CACHED_CLASSES)
def _layout(kind: Any) -> list[tuple[str, Any, Any]]:
    """Each field's name, default and default factory."""
    return [
        (each.name, each.default, each.default_factory if callable(each.default_factory) else None)
        for each in dataclasses.fields(kind)
    ]
