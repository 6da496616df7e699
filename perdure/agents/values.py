"""Values between the code and the log.

Validators may change a value, or depend on the time, so each value is validated once, where it enters. What
that gives is stored, which is called fixing it. From then on the value is only restored, which runs no
validator. Live code gets the restored value too, so it sees exactly what a replay will.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from typing import Annotated, Any, Never, NoReturn, get_origin

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError, WrapValidator
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import is_typeddict

from perdure.agents.annotations import copy_typed_dict, for_pydantic, has_fields, rewritten, type_name
from perdure.agents.arriving import prepared
from perdure.agents.booleans import check_numbers, has_boolean
from perdure.agents.rebuilding import Match, TypeMismatch, rebuild
from perdure.kernel.core import decimals
from perdure.kernel.core.errors import InvalidInput, Unstorable
from perdure.kernel.storage.codec import Form, ObjectCodec, StoredObject, holds_objects, visible

SCALARS = frozenset({str, int, float, bool, type(None)})
_ANYTHING = (Any, NoReturn, Never)


def adapter(kind: Any, accepts_instances: bool = False) -> TypeAdapter[Any]:
    try:
        # The text is part of the key because `int | str` equals `str | int`.
        return _cached_adapter(kind, accepts_instances, repr(kind))
    except TypeError:
        return _adapter(kind, accepts_instances)


@lru_cache(maxsize=2048)
def _cached_adapter(kind: Any, accepts_instances: bool, text: str) -> TypeAdapter[Any]:
    return _adapter(kind, accepts_instances)


def _adapter(kind: Any, accepts_instances: bool) -> TypeAdapter[Any]:
    kind = accepting_instances(kind) if accepts_instances else for_pydantic(kind)
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # it has a config of its own
        return TypeAdapter(kind)


def validate(value: Any, kind: Any, what: str) -> Any:
    """A value that enters, live or decoded, as its type. The objects in it are valid already."""
    if kind in _ANYTHING:
        return visible(value)
    try:
        if holds_objects(value):
            value = prepared(value, kind)
        if type(value) is kind:
            return value
        checker = adapter(kind, accepts_instances=holds_instances(value))
        return checker.validate_python(value, strict=False, by_name=True)
    except (ValidationError, InvalidInput) as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise InvalidInput(f"{what} is not a valid {type_name(kind)}: {problem}") from None


def holds_instances(value: Any) -> bool:
    """Whether a live value is, or has in its containers, a model, a dataclass or an enum."""
    if type(value) in SCALARS:
        return False
    if type(value) in (dict, list, tuple, set, frozenset):
        return any(map(holds_instances, value.values() if isinstance(value, dict) else value))
    return has_fields(type(value)) or isinstance(value, Enum)


def accepting_instances(kind: Any) -> Any:
    """The annotation, changed to let objects pass. Pydantic would run their model validators again."""

    classes: list[type] = []

    def accepting(leaf: Any) -> Any:
        cls = get_origin(leaf) or leaf
        if is_typeddict(cls):
            return copy_typed_dict(leaf, accepting_instances)
        if not has_fields(cls):
            return leaf
        classes.append(cls)
        return Annotated[leaf, WrapValidator(partial(_accept_instance, cls, classes))]

    return rewritten(kind, accepting)


def _accept_instance(cls: type, classes: list[type], value: Any, validate: Callable[[Any], Any]) -> Any:
    generic = getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")
    if isinstance(value, cls) or type(value) is generic:
        return value
    if isinstance(value, tuple(classes)):  # it is for another member of a union, which this one must not take
        raise ValueError(f"it is a {type(value).__name__}")
    return validate(value)


def fixed(given: Any, valid: Any, kind: Any, codec: ObjectCodec, what: str) -> Any:
    """What to record of a value that was `given`, and that validation has made `valid`."""
    with suppress(Unstorable):
        stored = codec.stored(valid, what)
        if _fits(stored, kind):
            return stored
        if not holds_objects(stored):  # a validator has changed its type
            return as_data(stored)
    # A validator has made something that would not come back, such as a client. It is made anew each time.
    return unvalidated(codec.stored(given, what))


def unvalidated(stored: Any) -> StoredObject:
    """Mark data as needing validation whenever it is restored."""
    return StoredObject(Form.UNVALIDATED, stored, visible(stored))


def as_data(stored: Any) -> StoredObject:
    """Mark a value as not being of its annotated type."""
    return StoredObject(Form.MISFIT, stored, visible(stored))


def _is_marked_as_data(stored: Any) -> bool:
    return isinstance(stored, StoredObject) and stored.form is Form.MISFIT


def _fits(stored: Any, kind: Any) -> bool:
    try:
        rebuild(stored, kind, Match.MOVED)
    except (TypeMismatch, InvalidInput):
        return False
    return True


def restore(stored: Any, kind: Any, what: str) -> Any:
    """The value that `fixed` recorded. Raises `InvalidInput` if a deploy has left no type for it."""
    if _is_marked_as_data(stored):
        return visible(stored)
    with suppress(TypeMismatch):
        return rebuild(stored, kind, Match.RENAMED)
    # Bare data that no longer fits, as when a dict has become a model, has not met its new type's validators.
    if not _has_validated_objects(stored):
        return validate(stored, kind, what)
    raise InvalidInput(
        f"{what} is not a valid {type_name(kind)}: it was stored with another class, or without a field "
        "that is now required. Give new fields a default."
    )


def _has_validated_objects(stored: Any) -> bool:
    """Whether stored data holds validated objects, rather than data that still needs validation."""
    return bool(stored.classes) if isinstance(stored, StoredObject) else holds_objects(stored)


def fixed_result(result: Any, kind: Any, codec: ObjectCodec, what: str, *, is_valid: bool = False) -> Any:
    """What to record of a result. Raises `Unstorable`.

    One that is not of its type yet, such as the data that a person gives for a doubt, is validated here.
    """
    if type(result) in SCALARS and (kind is type(result) or kind is Any):
        return result
    stored = codec.stored(result, what)
    # What has happened must not turn into an error because an annotation or a validator is wrong.
    with suppress(Exception):
        if kind in _ANYTHING or _fits(stored, kind):
            return stored
        if not is_valid:
            return fixed(stored, validate(stored, kind, what), kind, codec, what)
    return as_data(stored)


def check_booleans(stored: Any, kind: Any, what: str) -> None:
    """Raise `InvalidInput` if the value has true or false where `kind` has a number."""
    if kind is not bool and kind not in _ANYTHING and has_boolean(stored):
        for schema in _schemas(adapter(kind)):
            check_numbers(stored, schema, what)


class _AnyTypeSchema(GenerateJsonSchema):
    """Takes a type that has no schema for `Any`, so that the fields beside it are still checked."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}

    def emit_warning(self, kind: Any, detail: str) -> None:
        pass


@lru_cache(maxsize=2048)
def _schemas(checker: TypeAdapter[Any]) -> list[dict[str, Any]]:
    """A field may be given by its alias or by its name, and a schema has only one of them."""
    try:
        aliased = checker.json_schema(schema_generator=_AnyTypeSchema)
        named = checker.json_schema(schema_generator=_AnyTypeSchema, by_alias=False)
    except PydanticUserError:
        return []
    return [aliased] if aliased == named else [aliased, named]


def result_problem(stored: Any, kind: Any) -> str:
    """Why a result that a person has given cannot be handed to code that expects `kind`, if it cannot."""
    if kind in _ANYTHING or _is_marked_as_data(stored):
        return ""
    try:
        check_booleans(stored, kind, "The result")
        if not _fits(stored, kind):
            validate(stored, kind, "The result")
    except InvalidInput as error:
        return str(error)
    except Exception as error:  # a validator raised it, and its message may have the value in it
        return f"The result is not a valid {type_name(kind)}: validating it raised {type(error).__name__}."
    return ""


def restore_result(stored: Any, kind: Any) -> Any:
    """A recorded result. One that does not fit its annotation comes back as data."""
    if type(stored) is kind and kind in SCALARS:
        return stored
    if kind in _ANYTHING or _is_marked_as_data(stored):
        return visible(stored)
    with suppress(TypeMismatch):
        return rebuild(stored, kind, Match.RENAMED)
    return visible(stored) if _has_validated_objects(stored) else validated_result(stored, kind)


def validated_result(data: Any, kind: Any) -> Any:
    """A result that was stored as bare data, which only validation can give a type."""
    try:
        return validate(data, kind, "The result")
    except (InvalidInput, PydanticUserError):
        return visible(data)


class FormSchema(GenerateJsonSchema):
    """Gives the text of a `Decimal` a pattern, without which a form cannot tell it from `float | str`."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().decimal_schema(schema)
        as_text = generated.get("anyOf", [generated])[-1]
        as_text.setdefault("pattern", decimals.PATTERN)
        return generated


def schema_of(kind: Any) -> dict[str, Any]:
    """The type's JSON Schema, or an empty one if it has none."""
    try:
        return adapter(kind).json_schema(schema_generator=FormSchema)
    except PydanticUserError:
        return {}


def explain(error: ValidationError) -> str:
    """What is wrong and where. It leaves the values out, as they may be secret or huge."""
    problems = [
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}" if each["loc"] else each["msg"]
        for each in error.errors()[:10]
    ]
    return "; ".join(problems) + "."


async def resolved(value: Any) -> Any:
    """The result of a user's function that may or may not be async."""
    return await value if inspect.isawaitable(value) else value
