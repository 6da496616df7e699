"""Refuses true or false where a number is declared.

Pydantic reads True as 1, so a slip in an input, an argument, an answer or a signal would become an amount
that nobody chose. The check goes by JSON Schema, as that is all that a client has of a question's type, or
the engine of another framework's tool. It is made where a value enters, and never on one that is restored.
"""

from collections.abc import Mapping
from typing import Any

from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.schemas import Schema, alternatives, keyword, may_be, named_types, of_field, of_item
from perdure.kernel.storage.codec import StoredObject, visible

_SEQUENCES = (list, tuple, set, frozenset)


def check_numbers(value: Any, schema: Schema, what: str) -> None:
    """Raise `InvalidInput` if the data has a boolean where its JSON Schema wants a number."""
    if not has_boolean(value):
        return

    def check(part: Any, schemas: list[Any], path: tuple[str, ...]) -> None:
        options = alternatives(schemas, schema)
        if isinstance(part, bool) and _wants_number(options):
            where = f" for {'.'.join(path)}" if path else ""
            raise InvalidInput(f"{what} has true or false{where}, where a number is needed. Give a number.")
        if isinstance(part, dict):
            options = [each for each in options if _could_be(each, part)] or options
            for key, item in part.items():
                check(item, [of_field(each, key) for each in options], (*path, str(key)))
        elif isinstance(part, _SEQUENCES):
            for index, item in enumerate(part):
                check(item, [of_item(each, index) for each in options], (*path, str(index)))

    check(visible(value), [schema], ())


def has_boolean(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_boolean, value.values()))
    if isinstance(value, _SEQUENCES):
        return any(map(has_boolean, value))
    return has_boolean(value.view) if type(value) is StoredObject else type(value) is bool


def _wants_number(options: list[Schema]) -> bool:
    if any(may_be(each, "boolean") for each in options):
        return False
    return any(type in ("integer", "number") for each in options for type in named_types(each))


def _could_be(schema: Schema, data: dict[Any, Any]) -> bool:
    """Whether an object can be meant for this member of a union: it has the member's fields and its tags."""
    if not may_be(schema, "object") or any(name not in data for name in keyword(schema, "required", list)):
        return False
    return all(
        data[name] == field["const"]
        for name, field in keyword(schema, "properties", Mapping).items()
        if name in data and isinstance(field, Mapping) and "const" in field
    )
