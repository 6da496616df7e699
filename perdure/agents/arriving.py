"""Getting data ready for its one validation.

Data may hold stored objects, which are valid already and are rebuilt. And JSON has no bytes, so data from
a network has them as base64. Only the annotation can say where either is, so this walks the two together.
"""

import base64
import json
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from pydantic import (
    BeforeValidator,
    EncodedBytes,
    PlainValidator,
    RootModel,
    SecretBytes,
    SecretStr,
    WrapValidator,
)

from perdure.agents.annotations import attribute_types, has_fields, members, type_name
from perdure.agents.rebuilding import Match, TypeMismatch, is_imported, rebuild
from perdure.kernel.core.content import File, Image
from perdure.kernel.core.decimals import Rounded, as_floats, has_rounded, read_float, replaced, unrounded
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.schemas import Schema
from perdure.kernel.storage.codec import Form, StoredObject, visible

OWN_DECODERS = (EncodedBytes, BeforeValidator, PlainValidator, WrapValidator)
_BLOCKS = {"file": File, "image": Image}


def read_json(text: str | bytes, **options: Any) -> Any:
    """As `json.loads`, with a `Rounded` for each number that a float does not hold."""
    return json.loads(text, parse_float=read_float, **options)


def from_json(data: Any) -> Any:
    """Mark data as having come over a network. A long number is kept both as a `Decimal` and as a float."""
    if has_rounded(data):
        exact = replaced(data, Rounded, lambda number: Decimal(number.written))
        return StoredObject(Form.JSON, exact, as_floats(data))
    return StoredObject(Form.JSON, data, data) if isinstance(data, str | list | dict) else data


def from_keyboard(text: str) -> Any:
    """Mark what a person has typed: JSON if it is JSON, or else text.

    Only the annotation can say whether `19.90` is a float, a `Decimal` or text, so all three are kept.
    """
    try:
        shown = json.loads(text, parse_constant=_not_json)
        exact = json.loads(text, parse_float=_number)
    except (ValueError, ArithmeticError, RecursionError):
        return from_json(text)
    if shown is None or isinstance(shown, str):
        return from_json(shown)
    return StoredObject(Form.JSON, exact, shown, extra={"typed": text})


def has_digits(value: Any) -> bool:
    """Whether a value that has been marked here may have more digits than it shows."""
    return isinstance(value, StoredObject) and value.form is Form.JSON and value.state is not value.view


def with_digits(value: Any, schema: Schema) -> Any:
    """A marked value for a reader that has no annotation, and so takes what it shows: a model, say."""
    if not has_digits(value):
        return value
    as_read = replaced(value.state, Decimal, lambda number: read_float(str(number)))
    return replace(value, view=unrounded(as_read, schema)) if has_rounded(as_read) else value


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _number(text: str) -> float | Decimal:
    return float(text) if repr(float(text)) == text else Decimal(text)


def prepared(data: Any, kind: Any, is_json: bool = False) -> Any:
    """The data, with its stored objects rebuilt and its base64 decoded, ready to validate as `kind`.

    Raises `InvalidInput`, whose message continues a sentence about the value.
    """
    if isinstance(data, StoredObject):
        return _object(data, kind, is_json)
    if is_json and _decodes_itself(kind):
        return data
    options = members(kind)
    if is_json and isinstance(data, Decimal):
        return data if any(Decimal in _unwrapped(each) for each in options) else float(data)
    if isinstance(data, str):
        wants_bytes = bytes in options or SecretBytes in options
        return _decoded(data) if is_json and wants_bytes and str not in options else data
    if type(data) not in (dict, list, tuple, set, frozenset):
        return data
    options = [each for option in options for each in _unwrapped(option)]
    if type(data) is not dict:
        return type(data)(
            prepared(item, _item_type(options, index), is_json) for index, item in enumerate(data)
        )
    if is_json and (block := _BLOCKS.get(str(data.get("type")))) in options:
        return _block(block, data)
    options = [each for each in options if _tags_agree(each, data)] or options
    return {visible(key): prepared(item, _value_type(options, key), is_json) for key, item in data.items()}


def _object(stored: StoredObject, kind: Any, is_json: bool) -> Any:
    if not stored.classes:
        as_typed = "typed" in stored.extra and all(map(_is_text, members(kind)))
        data = stored.extra["typed"] if as_typed else stored.state
        return prepared(data, kind, is_json or stored.form is Form.JSON)
    with suppress(TypeMismatch):
        return rebuild(stored, kind, Match.MOVED)
    name = stored.classes[0]
    wants_object = any(has_fields(each) and not issubclass(each, dict) for each in map(_class, members(kind)))
    if stored.form is Form.FIELDS and wants_object and is_imported(name) and not _has(kind, name):
        raise InvalidInput(
            f"it has a {name.rpartition(':')[2].rpartition('.')[2]} in place of {type_name(kind)}."
        )
    # The sender has classes of its own, so to this process the object is data.
    return visible(stored)


def _is_text(member: Any) -> bool:
    """Whether this member of a union takes nothing but text, or None."""
    classes = map(type, get_args(member)) if get_origin(member) is Literal else [member]
    texts = (str, bytes, SecretStr, SecretBytes, type(None))
    return all(isinstance(cls, type) and issubclass(cls, texts) for cls in classes)


def _has(kind: Any, name: str) -> bool:
    """Whether the class is in the annotation, so that only a change of its fields kept it from fitting."""
    return any(getattr(_class(each), "__qualname__", "") == name.partition(":")[2] for each in members(kind))


def _class(member: Any) -> Any:
    return get_origin(member) or member


def _unwrapped(member: Any) -> list[Any]:
    if isinstance(member, type) and issubclass(member, RootModel):
        return members(attribute_types(member)["root"])
    return [member]


def _decodes_itself(kind: Any) -> bool:
    if get_origin(kind) is Annotated:
        return any(isinstance(each, OWN_DECODERS) for each in kind.__metadata__) and bytes in members(kind)
    return len(members(kind)) > 1 and any(map(_decodes_itself, get_args(kind)))


def _decoded(text: str) -> bytes:
    try:
        # Pydantic's own JSON uses the URL-safe alphabet.
        return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        raise InvalidInput("it has text for bytes that is not base64. Encode it.") from None


def _block(block: Any, data: dict[str, Any]) -> Any:
    match data:
        case {"data": str(encoded), "media_type": str(media_type)}:
            return block(_decoded(encoded), media_type, str(data.get("name", "")))
    return data


def _either(kinds: list[Any]) -> Any:
    return Union[tuple(kinds)] if kinds else Any  # noqa: UP007


def _item_type(options: list[Any], index: int) -> Any:
    found = []
    for option in options:
        cls = _class(option)
        args = get_args(option)
        if hasattr(cls, "_fields"):
            found += list(attribute_types(cls, args).values())[index : index + 1]
        elif cls is tuple and ... not in args:
            found += args[index : index + 1]
        elif isinstance(cls, type) and not has_fields(cls) and not hasattr(cls, "keys"):
            found += args[:1]
    return _either(found)


def _tags_agree(option: Any, data: dict[Any, Any]) -> bool:
    """Whether the data has this member's values for its literal fields, as in a tagged union."""
    if not has_fields(_class(option)):
        return True
    for name, hint in attribute_types(_class(option)).items():
        [first, *others] = members(hint)
        if not others and get_origin(first) is Literal and name in data and data[name] not in get_args(first):
            return False
    return True


def _value_type(options: list[Any], key: Any) -> Any:
    found = []
    for option in options:
        cls = _class(option)
        args = get_args(option)
        if has_fields(cls):
            hints = attribute_types(cls, args)
            found += [_field_type(cls, name, hints[name]) for name in hints if key in spellings(cls, name)]
        elif hasattr(cls, "keys"):
            found += args[1:2]
    return _either(found)


def spellings(cls: Any, name: str) -> list[Any]:
    """The keys under which a model's field may be given: its name and its aliases."""
    field = getattr(cls, "__pydantic_fields__", {}).get(name)
    alias = field and field.validation_alias
    return [name, *getattr(alias, "choices", [alias])]


def _field_type(cls: type, name: str, hint: Any) -> Any:
    """A field of bytes whose own validator sees the raw text is left to that."""
    decorators = getattr(cls, "__pydantic_decorators__", None)
    if not decorators:
        return hint
    for each in decorators.field_validators.values():
        if name in each.info.fields and each.info.mode != "after" and bytes in members(hint):
            return Any
    return hint
