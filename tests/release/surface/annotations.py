"""Types and defaults as text that is the same on every Python, wherever a class is defined."""

import dataclasses
import inspect
import typing
from enum import Enum
from pathlib import PurePath
from types import NoneType, UnionType

import typing_extensions

from tests.release.surface.compare import ANY

_WRAPPERS = (typing.Annotated, typing.Required, typing.NotRequired, typing.ClassVar, typing.Final)


def hints(owner):
    try:
        return typing_extensions.get_type_hints(owner)
    except NameError:  # imported only for type checkers
        return inspect.get_annotations(owner)


def alternatives(hint):
    """The members of a union, so that a wider one can be told from a narrower."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return sorted({each for part in parts for each in alternatives(part)})
    if origin is typing.Literal:
        return sorted(map(shown, parts))
    if origin in _WRAPPERS:
        return alternatives(parts[0])
    if origin and parts and not isinstance(hint, typing.ParamSpecArgs | typing.ParamSpecKwargs):
        return [f"{_name(origin)}[{_listed(parts)}]"]
    return [_name(origin or hint)]


def _listed(hints):
    return ", ".join(" | ".join(alternatives(each)) for each in hints)


def _name(hint):
    match hint:
        case list() | tuple():
            return f"[{_listed(hint)}]"
        case str():
            return hint
        case typing.ForwardRef():
            return hint.__forward_arg__
        case typing.TypeVar() | typing.ParamSpec():
            return "T"
    if hint in (None, NoneType):
        return "None"
    if hint is ...:
        return "..."
    name = getattr(hint, "__name__", None) or hint._name
    return ANY if name.startswith("_") else name


def shown(value):
    if isinstance(value, Enum):
        return shown(value.value)
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, PurePath):
        return repr(value.as_posix())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(shown, value)))}}}"
    if isinstance(value, typing.Mapping):
        return f"{{{', '.join(f'{shown(key)}: {shown(each)}' for key, each in value.items())}}}"
    if isinstance(value, type) or value is ...:
        return _name(value)
    if dataclasses.is_dataclass(value):
        given = [each for each in dataclasses.fields(value) if getattr(value, each.name) != default_of(each)]
        fields = ", ".join(f"{each.name}={shown(getattr(value, each.name))}" for each in given)
        return f"{type(value).__name__}({fields})"
    return "a function" if callable(value) else "an object"


def default_of(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
