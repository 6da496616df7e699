"""Refuses true or false where a number is declared.

Pydantic reads True as 1, so a slip in an input, an argument, an answer or a signal would become an amount
that nobody chose. The check goes by JSON Schema, as that is all that a client has of a question's type, or
the engine of another framework's tool. It is made where a value enters, and never on one that is restored.
"""

from collections.abc import Mapping
from typing import Any

from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.storage.codec import StoredObject, visible

Schema = Mapping[str, Any]

_SEQUENCES = (list, tuple, set, frozenset)


def check_numbers(value: Any, schema: Schema, what: str) -> None:
    """Raise `InvalidInput` if the data has a boolean where its JSON Schema wants a number."""
    if not has_boolean(value):
        return

    def check(part: Any, schemas: list[Any], path: tuple[str, ...]) -> None:
        options = [option for each in schemas for option in _options(each, schema)]
        if isinstance(part, bool) and _wants_number(options):
            where = f" for {'.'.join(path)}" if path else ""
            raise InvalidInput(f"{what} has true or false{where}, where a number is needed. Give a number.")
        if isinstance(part, dict):
            options = [each for each in options if _could_be(each, part)] or options
            for key, item in part.items():
                check(item, [_of_value(each, key) for each in options], (*path, str(key)))
        elif isinstance(part, _SEQUENCES):
            for index, item in enumerate(part):
                check(item, [_of_item(each, index) for each in options], (*path, str(index)))

    check(visible(value), [schema], ())


def has_boolean(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(has_boolean, value.values()))
    if isinstance(value, _SEQUENCES):
        return any(map(has_boolean, value))
    return has_boolean(value.view) if type(value) is StoredObject else type(value) is bool


def _options(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> list[Schema]:
    """The alternatives that a schema allows, with its references followed."""
    if not isinstance(schema, Mapping):
        return [{}] if schema else []
    if (reference := schema.get("$ref")) and reference not in followed:
        target = root.get("$defs", {}).get(reference.rpartition("/")[2], {})
        return _options(target, root, (*followed, reference))
    if union := schema.get("anyOf") or schema.get("oneOf"):
        return [option for each in union for option in _options(each, root, followed)]
    types = schema.get("type")
    return [{**schema, "type": each} for each in types] if isinstance(types, list) else [schema]


def _wants_number(options: list[Schema]) -> bool:
    types = {each.get("type") for each in options}
    return bool(types & {"integer", "number"}) and not types & {"boolean", None}


def _could_be(schema: Schema, data: dict[Any, Any]) -> bool:
    """Whether an object can be meant for this member of a union: it has the member's fields and its tags."""
    if schema.get("type", "object") != "object":
        return False
    required = schema.get("required")
    if isinstance(required, list) and any(name not in data for name in required):
        return False
    return all(
        data[name] == field["const"]
        for name, field in schema.get("properties", {}).items()
        if name in data and isinstance(field, Mapping) and "const" in field
    )


def _of_value(schema: Schema, key: Any) -> Any:
    """The schema of an object's value. False stands for none, as in JSON Schema."""
    if schema.get("type", "object") != "object":
        return False
    if "properties" in schema:
        return schema["properties"].get(key, schema.get("additionalProperties", False))
    patterned = list(schema.get("patternProperties", {}).values())
    return schema.get("additionalProperties", {"anyOf": patterned} if patterned else True)


def _of_item(schema: Schema, index: int) -> Any:
    if schema.get("type", "array") != "array":
        return False
    leading = schema.get("prefixItems", ())
    return leading[index] if index < len(leading) else schema.get("items", True)
