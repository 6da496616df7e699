"""Reading type annotations: what they are made of, and whether their values can be stored."""

import dataclasses
import inspect
import io
import types
import typing
from collections import abc
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Annotated, Any, ForwardRef, TypeVar, Union, get_args, get_origin

import typing_extensions
from pydantic import BaseModel, IPvAnyAddress, IPvAnyInterface, IPvAnyNetwork
from typing_extensions import is_typeddict

from perdure.kernel.core.errors import ConfigError

_QUALIFIERS = (Annotated, typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly)
_STORABLE_MODULES = frozenset(
    {"collections", "datetime", "decimal", "fractions", "ipaddress", "pathlib", "re", "typing", "uuid"}
    | {"numpy", "pandas", "pydantic", "pydantic_core", "typing_extensions"}
)
_STORABLE_BASES = (str, int, float, complex, bytes, bytearray, abc.Mapping, list, tuple, set, frozenset)
_NEVER_STORABLE = (abc.Iterator, abc.AsyncIterable, abc.Awaitable, io.IOBase, type, BaseException)
_COPIED_ATTRIBUTES = (
    "__doc__",
    "__module__",
    "__required_keys__",
    "__optional_keys__",
    "__pydantic_config__",
)
_ARRAYS = ("ndarray", "DataFrame", "Series")


def bare(kind: Any) -> Any:
    """The type itself, without `Annotated`, aliases and the like."""
    while True:
        origin = get_origin(kind)
        if origin in _QUALIFIERS:
            kind = get_args(kind)[0]
        elif isinstance(kind, TypeVar):
            kind = Union[kind.__constraints__] if kind.__constraints__ else kind.__bound__ or Any  # noqa: UP007
        elif kind is IPvAnyAddress or kind is IPvAnyInterface:  # they only stand for these
            kind = IPv4Address | IPv6Address
        elif kind is IPvAnyNetwork:
            kind = IPv4Network | IPv6Network
        elif isinstance(kind, typing.NewType):
            kind = kind.__supertype__
        elif type(origin or kind).__name__ == "TypeAliasType":
            alias = origin or kind
            value = _substituted(
                alias.__value__, dict(zip(alias.__type_params__, get_args(kind), strict=False))
            )
            kind = rewritten(value, lambda leaf, alias=alias: alias if _names(leaf, alias) else leaf)  # type: ignore[misc]
        else:
            return type(None) if kind is None else kind


def _names(leaf: Any, alias: Any) -> bool:
    """Whether this is the quoted name by which a recursive alias refers to itself."""
    return bool(getattr(leaf, "__forward_arg__", leaf) == alias.__name__)


def members(kind: Any) -> list[Any]:
    """The bare members of a union, or the bare type alone."""
    kind = bare(kind)
    if get_origin(kind) in (Union, types.UnionType):
        return [each for member in get_args(kind) for each in members(member)]
    return [kind]


def rewritten(kind: Any, change: Callable[[Any], Any]) -> Any:
    """The annotation with `change` applied to each type in it that is no union or container."""
    origin = get_origin(kind)
    args = get_args(kind)
    if origin is Annotated:
        inner = rewritten(args[0], change)
        return kind if inner is args[0] else Annotated[(inner, *args[1:])]
    if origin is None or origin is typing.Literal or dataclasses.is_dataclass(origin) or is_typeddict(origin):
        return change(kind)
    changed = tuple(rewritten(each, change) for each in args)
    if all(new is old for new, old in zip(changed, args, strict=True)):
        return kind
    generic: Any = Union if origin is types.UnionType else origin
    return generic[changed if len(changed) > 1 else changed[0]]


def _substituted(kind: Any, values: dict[Any, Any]) -> Any:
    if isinstance(kind, TypeVar):
        return values.get(kind, kind)
    if isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not BaseModel:
        parameters = kind.__pydantic_generic_metadata__["parameters"]
    else:
        parameters = getattr(kind, "__parameters__", ()) if get_origin(kind) else ()
    return kind[tuple(values.get(each, each) for each in parameters)] if parameters and values else kind


def attribute_types(cls: type, args: tuple[Any, ...] = ()) -> dict[str, Any]:
    """The annotations of a class's attributes, given the arguments of its type parameters."""
    hints = _hints(cls)
    values = dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))
    return {name: _substituted(hint, values) for name, hint in hints.items()} if values else hints


_read: dict[type, dict[str, Any]] = {}
UNREADABLE = ForwardRef("unreadable")
"""Stands for an annotation that uses a name which its module does not have."""


def _hints(cls: type) -> dict[str, Any]:
    if cls is BaseModel:  # it has no fields, and lacks what pydantic gives its subclasses
        return {}
    if cls in _read:
        return _read[cls]
    if issubclass(cls, BaseModel) and not cls.__pydantic_fields_complete__:
        cls.model_rebuild(raise_errors=False)
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("pydantic."):
            hints |= {name: _evaluated(hint, base) for name, hint in inspect.get_annotations(base).items()}
    for parent in _generic_bases(cls):
        declared = _hints(get_origin(parent))
        inherited = attribute_types(get_origin(parent), get_args(parent))
        hints |= {name: hint for name, hint in inherited.items() if hints.get(name) == declared[name]}
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():
        hints[name] = field.rebuild_annotation()
    # A name that is missing now may be defined further down its module.
    if UNREADABLE not in hints.values() and getattr(cls, "__pydantic_fields_complete__", True):
        _read[cls] = hints
    return hints


def _generic_bases(cls: type) -> list[Any]:
    """The generic bases to which a class gives arguments, such as `Page[Order]`."""
    return [each for each in vars(cls).get("__orig_bases__", ()) if isinstance(get_origin(each), type)]


def _evaluated(hint: Any, owner: type) -> Any:
    """Evaluate one annotation alone, so that a name imported only for type checkers spoils no other."""
    holder = type("Holder", (), {"__annotations__": {"hint": hint}, "__module__": owner.__module__})
    names = {**vars(inspect.getmodule(owner) or types), owner.__name__: owner}
    try:
        return typing.get_type_hints(holder, names, names, include_extras=True)["hint"]
    except (NameError, TypeError, AttributeError):
        return UNREADABLE


def for_pydantic(kind: Any) -> Any:
    """The annotation in a form that pydantic takes: before Python 3.12 it refuses `typing.TypedDict`."""
    return rewritten(kind, _portable)


def _portable(kind: Any) -> Any:
    cls = get_origin(kind) or kind
    return (
        copy_typed_dict(kind, for_pydantic)
        if is_typeddict(cls) and type(cls).__module__ == "typing"
        else kind
    )


_copies: dict[Any, Any] = {}


def copy_typed_dict(kind: Any, change: Callable[[Any], Any]) -> Any:
    """A `TypedDict` like this one, with `change` applied to the annotation of each key."""
    if (kind, change) not in _copies:
        cls = get_origin(kind) or kind
        # The copy is known before its fields are, as they may refer to it.
        copy = typing_extensions.TypedDict(cls.__name__, {})  # type: ignore[misc]  # noqa: UP013
        _copies[kind, change] = copy
        for name in _COPIED_ATTRIBUTES:
            if hasattr(cls, name):
                setattr(copy, name, getattr(cls, name))
        hints = attribute_types(cls, get_args(kind))
        copy.__annotations__ = {name: change(hint) for name, hint in hints.items()}
    return _copies[kind, change]


def has_fields(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    return (
        issubclass(cls, BaseModel)
        or dataclasses.is_dataclass(cls)
        or is_typeddict(cls)
        or hasattr(cls, "_fields")
    )


def subclasses(cls: type) -> Iterator[type]:
    """The subclasses of `cls` that are already imported, the newest first."""
    direct: list[type] = type.__subclasses__(cls)
    for each in reversed(direct):
        yield each
        yield from subclasses(each)


def check_storable(kind: Any, what: str) -> None:
    """Refuse now a type whose every value would be refused later, perhaps after an effect."""
    queue = [kind]
    seen = []
    for each in queue:
        for member in members(each):
            cls = get_origin(member) or member
            if member in seen or not isinstance(cls, type):
                continue
            seen.append(member)
            queue += get_args(member)
            if has_fields(cls):
                queue += _stored_types(cls, what)
            elif not _may_be_stored(cls):
                raise ConfigError(
                    f"{what} cannot be stored, as it has the type {cls.__name__} in it. "
                    "Use JSON types, dataclasses or pydantic models."
                )


def _stored_types(cls: type, what: str) -> list[Any]:
    hints = attribute_types(cls)
    for name, hint in hints.items():
        if hint is UNREADABLE and not issubclass(cls, BaseModel):
            raise ConfigError(
                f"{what} could not be restored, as the annotation of {cls.__name__}.{name} cannot be read. "
                "Define or import its type at the top of the module, before the function."
            )
    return list(hints.values())


def _may_be_stored(cls: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if (
        issubclass(cls, _NEVER_STORABLE)
        or cls == abc.Callable  # type: ignore[comparison-overlap]
        or (cls.__name__ in _ARRAYS and packages & {"numpy", "pandas"})
    ):
        return False
    if cls.__module__.startswith("perdure."):  # such as a Context, which has an error of its own
        return True
    if (
        cls in (object, type(None))
        or issubclass(cls, _STORABLE_BASES)
        or packages & {*_STORABLE_MODULES, "enum", "abc"}
    ):
        return True
    return any(map(has_fields, subclasses(cls)))


def is_type(kind: Any) -> bool:
    """Whether this is an annotation. Pydantic takes anything else too, and then lets every value pass."""
    special = type(kind).__module__ in ("typing", "typing_extensions")
    return kind is None or isinstance(kind, type) or get_origin(kind) is not None or special


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")
