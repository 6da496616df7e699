"""Giving stored or model-written data the types that the code's annotations name."""

import inspect
from functools import lru_cache
from typing import Any, Never, NoReturn, get_origin

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from perdure.kernel.core.errors import InvalidInput


def adapter(kind: Any) -> TypeAdapter[Any]:
    try:
        # The text is part of the key because `int | str` equals `str | int`.
        return _cached_adapter(kind, repr(kind))
    except TypeError:
        return _adapter(kind)


@lru_cache(maxsize=2048)
def _cached_adapter(kind: Any, text: str) -> TypeAdapter[Any]:
    return _adapter(kind)


def _adapter(kind: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # it has a config of its own
        return TypeAdapter(kind)


def validate(value: Any, kind: Any, what: str) -> Any:
    if kind in (Any, NoReturn, Never) or type(value) is kind:
        return value
    try:
        return adapter(kind).validate_python(value, strict=False, by_name=True)
    except ValidationError as error:
        raise InvalidInput(f"{what} is not a valid {type_name(kind)}: {explain(error)}") from None


def restore(value: Any, kind: Any) -> Any:
    """For a result. What has happened must not turn into an error because an annotation is wrong."""
    try:
        return validate(value, kind, "The result")
    except InvalidInput:
        return value


def schema_of(kind: Any) -> dict[str, Any]:
    """The type's JSON Schema, or an empty one if it has none."""
    try:
        return adapter(kind).json_schema()
    except PydanticUserError:
        return {}


def is_type(kind: Any) -> bool:
    """Pydantic takes anything else for a type too, and then lets every value pass."""
    special = type(kind).__module__ in ("typing", "typing_extensions")
    return kind is None or isinstance(kind, type) or get_origin(kind) is not None or special


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind).replace("typing.", "")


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
