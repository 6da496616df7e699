"""Turning decoded data back into objects, as an annotation directs.

A stored object was valid when it was stored, and its validators may have changed it. So it is rebuilt
from its state, and none of its validators, `__init__` or `__post_init__` runs. The name that it was stored
with only chooses among the annotation's classes and their imported subclasses: nothing is imported.
"""

import dataclasses
import re
import sys
from collections import OrderedDict, abc, defaultdict, deque
from contextlib import suppress
from enum import Enum, IntEnum
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, RootModel
from pydantic_core import PydanticUndefined
from typing_extensions import is_typeddict

from perdure.agents.annotations import attribute_types, bare, has_fields, members, subclasses
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.storage.codec import Form, StoredObject, class_name, holds_objects, visible

_SEQUENCES = (list, tuple, set, frozenset)


class TypeMismatch(Exception):
    """The data is not of the annotation's type."""


class Match(IntEnum):
    """How closely a class must match the name that an object was stored with."""

    EXACT = 1
    MOVED = 2
    """The same name in another module, as when a script is `__main__` in one process only."""
    RENAMED = 3
    """The only class in the annotation that can take the object's fields."""


def rebuild(stored: Any, kind: Any, loosest: Match) -> Any:
    """The stored value as `kind`, matching classes no more loosely than `loosest`. Raises `TypeMismatch`."""
    if isinstance(stored, StoredObject) and not stored.classes:  # it has yet to be validated
        raise TypeMismatch
    for match in Match:
        if match < loosest:
            with suppress(TypeMismatch):
                return _rebuild(stored, kind, match)
    return _rebuild(stored, kind, loosest)


def rebuild_valid(stored: Any, kind: Any) -> Any:
    """Rebuild a field, or give it as data if it does not fit: a validator may have changed its type."""
    if not holds_objects(stored) and type(stored) is kind and kind not in (list, dict, set):
        return stored
    try:
        return rebuild(stored, kind, Match.RENAMED)
    except TypeMismatch:
        return visible(stored)


def _rebuild(stored: Any, kind: Any, match: Match) -> Any:
    found = []
    # A member that takes anything would turn an object into data, so it comes last.
    for member in sorted(members(kind), key=_takes_anything):
        try:
            found.append(_as_member(stored, member, match))
        except TypeMismatch:
            continue
        if match is not Match.RENAMED:
            break
    if len(found) != 1:
        raise TypeMismatch
    return found[0]


def _takes_anything(member: Any) -> bool:
    cls = get_origin(member) or member
    if cls in (list, dict, tuple, set, frozenset):
        return not get_args(member) or Any in get_args(member)
    return cls in (Any, object)


def _as_member(stored: Any, member: Any, match: Match) -> Any:
    cls = get_origin(member) or member
    args = get_args(member)
    if cls is Literal:
        return _literal(stored, args, match)
    if cls in (Any, object) or not isinstance(cls, type):
        return visible(stored)
    if isinstance(stored, StoredObject):
        return _object(stored, cls, args, match)
    if is_typeddict(cls):
        return _typed_dict(stored, cls, args, match)
    if cls is defaultdict and isinstance(stored, dict):  # its factory is code, so the annotation gives it
        value_type = bare(args[1]) if args else None
        return defaultdict(get_origin(value_type) or value_type, _contents(stored, dict, args, match))
    if cls is bytearray and isinstance(stored, bytes):
        return bytearray(stored)
    if _is_instance(stored, cls):
        return _contents(stored, cls, args, match)
    raise TypeMismatch


def _is_instance(stored: Any, cls: type) -> bool:
    if cls.__bases__ == (object,) and cls.__module__.startswith("pydantic."):
        return True  # such as FutureDatetime, which only stands for a check on another type
    if cls.__module__ == "numpy":
        return True  # its scalars are stored as plain ones
    if getattr(cls, "_is_protocol", False):
        return True
    return isinstance(stored, int | float if cls is float else cls)


def _literal(stored: Any, choices: tuple[Any, ...], match: Match) -> Any:
    for choice in choices:
        with suppress(TypeMismatch):
            if _as_member(stored, type(choice), match) == choice:
                return choice
    raise TypeMismatch


def _typed_dict(stored: Any, cls: Any, args: tuple[Any, ...], match: Match) -> Any:
    if not isinstance(stored, dict) or not cls.__required_keys__ <= stored.keys():
        raise TypeMismatch
    hints = attribute_types(cls, args)
    return {name: _rebuild(item, hints.get(name, Any), match) for name, item in stored.items()}


def _contents(stored: Any, cls: type, args: tuple[Any, ...], match: Match) -> Any:
    if type(stored) is dict:
        key_type, item_type = (*args, Any, Any)[:2]
        return {
            _rebuild(key, key_type, match): _rebuild(item, item_type, match) for key, item in stored.items()
        }
    if type(stored) not in _SEQUENCES:
        return stored
    if cls is tuple and args and args[-1] is not ...:
        if len(args) != len(stored):
            raise TypeMismatch
        return tuple(_rebuild(item, each, match) for item, each in zip(stored, args, strict=True))
    return type(stored)(_rebuild(item, args[0] if args else Any, match) for item in stored)


def _object(stored: StoredObject, cls: type, args: tuple[Any, ...], match: Match) -> Any:
    if not stored.classes:
        raise TypeMismatch
    is_plain = cls.__module__ in ("builtins", "collections.abc") or is_typeddict(cls)
    if is_plain and class_name(cls) != stored.classes[0]:
        # Such as a named tuple for `tuple`: the annotation asks for its contents alone.
        if stored.form is not Form.VALUE:
            raise TypeMismatch
        return _as_member(stored.state, cls[args] if args else cls, match)  # type: ignore[index]
    chosen = _choose(stored, cls, match)
    if issubclass(chosen, BaseModel):
        return _model(stored, chosen, cls)
    if stored.form is Form.FIELDS:
        return _dataclass(stored, chosen, attribute_types(chosen, args))
    if stored.form is Form.TEXT:
        return re.compile(stored.state) if chosen is re.Pattern else chosen(stored.state)
    if issubclass(chosen, Enum):
        return _enum(stored, chosen)
    built = _built_in(stored, chosen, args, match)
    for name, item in stored.private.items():
        object.__setattr__(built, name, rebuild_valid(item, attribute_types(chosen).get(name, Any)))
    return built


def _choose(stored: StoredObject, cls: type, match: Match) -> type[Any]:
    name = stored.classes[0]
    generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
    if _is_named(cls, name, match):
        return cls
    for each in subclasses(cls):
        if _is_named(each, name, match):
            return each
    if generic and _is_named(generic, name, match):
        return generic  # type: ignore[no-any-return]
    if match is Match.EXACT:
        raise TypeMismatch
    # `Page[Order]` is made where it is first written, so this process may only have `Page`.
    if "[" in name and _is_named(cls, name.partition("[")[0], match):
        return cls
    if any(_is_named(cls, base, match) for base in stored.classes[1:]):
        if stored.form is Form.TEXT:  # such as a path from another operating system
            return cls
        raise InvalidInput(
            f"A stored {cls.__name__} is of the subclass {name.replace(':', '.')}, which this process lacks. "
            "Import its module."
        )
    if match is Match.RENAMED and _could_be(stored, cls):
        return cls
    raise TypeMismatch


def _is_named(cls: type, name: str, match: Match) -> bool:
    return class_name(cls) == name if match is Match.EXACT else cls.__qualname__ == name.partition(":")[2]


def _could_be(stored: StoredObject, cls: type) -> bool:
    if stored.form is Form.FIELDS:
        return (
            has_fields(cls)
            and not issubclass(cls, RootModel | tuple)
            and bool(stored.state.keys() & attribute_types(cls))
        )
    return stored.form is Form.VALUE and (issubclass(cls, Enum | RootModel) or hasattr(cls, "_fields"))


def is_imported(name: str) -> bool:
    """Whether this process has the class with this `class_name`. One from inside a function counts."""
    module, _, path = name.partition("[")[0].partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        if part == "<locals>":
            break
        found = getattr(found, "__dict__", {}).get(part)
    return found is not None


def _model(stored: StoredObject, cls: type[BaseModel], annotated: type) -> BaseModel:
    # An object of a generic class that was made without arguments gets them from the annotation.
    hints = attribute_types(annotated if issubclass(annotated, cls) else cls)
    state = stored.state if stored.form is Form.FIELDS else {"root": stored.state}
    values: dict[str, Any] = {}
    for name, field in cls.__pydantic_fields__.items():
        if name in state:
            values[name] = rebuild_valid(state[name], hints[name])
        elif field.is_required():
            raise TypeMismatch
        else:  # a deploy has added it
            values[name] = field.get_default(call_default_factory=True, validated_data=values)
    fields_set = (values.keys() & state.keys()) - set(stored.unset) | stored.extra.keys()
    private: dict[str, Any] = {}
    for name, item in stored.private.items():
        home = private if name in cls.__private_attributes__ else values
        home[name] = rebuild_valid(item, hints.get(name, Any))
    for name, attribute in cls.__private_attributes__.items():
        if name not in private:
            default = attribute.default_factory() if attribute.default_factory else attribute.get_default()  # type: ignore[call-arg]
            if default is not PydanticUndefined:
                private[name] = default
    model = cls.__new__(cls)
    object.__setattr__(model, "__dict__", values)
    object.__setattr__(model, "__pydantic_fields_set__", fields_set)
    if not issubclass(cls, RootModel):
        extra = rebuild_valid(dict(stored.extra), hints.get("__pydantic_extra__", Any))
        object.__setattr__(
            model, "__pydantic_extra__", extra if cls.model_config.get("extra") == "allow" else None
        )
    if not issubclass(cls, RootModel) or cls.__pydantic_post_init__:
        object.__setattr__(model, "__pydantic_private__", private if cls.__pydantic_post_init__ else None)
    return model


def _dataclass(stored: StoredObject, cls: type[Any], hints: dict[str, Any]) -> Any:
    if not dataclasses.is_dataclass(cls):
        raise TypeMismatch
    built = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in stored.state:
            value = rebuild_valid(stored.state[field.name], hints.get(field.name, Any))
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            value = field.default
        else:
            raise TypeMismatch
        object.__setattr__(built, field.name, value)
    for name, item in stored.private.items():
        object.__setattr__(built, name, rebuild_valid(item, hints.get(name, Any)))
    return built


def _enum(stored: StoredObject, cls: type[Enum]) -> Enum:
    for member in cls:
        if rebuild_valid(stored.state, type(member.value)) == member.value:
            return member
    try:
        return cls(stored.view)  # flags combine into values that no member has
    except ValueError:
        raise TypeMismatch from None


def _built_in(stored: StoredObject, cls: type[Any], args: tuple[Any, ...], match: Match) -> Any:
    """An object of a subclass of a built-in type."""
    state = stored.state
    base: Any = next((each for each in (deque, OrderedDict) if issubclass(cls, each)), type(state))
    if not issubclass(cls, base):
        raise TypeMismatch
    if hasattr(cls, "_fields"):
        if len(state) != len(cls._fields):
            raise TypeMismatch
        hints = attribute_types(cls, args)
        items = [
            rebuild_valid(item, hints.get(name, Any)) for name, item in zip(cls._fields, state, strict=True)
        ]
        return tuple.__new__(cls, items)
    contents = _contents(state, cls, args, match)
    if not issubclass(base, abc.MutableSequence | abc.MutableMapping | abc.MutableSet):
        return base.__new__(cls, contents)
    built = base.__new__(cls)
    base.__init__(built, contents, **stored.extra)
    return built
