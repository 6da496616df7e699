"""Refuses true or false where a number is awaited from outside.

Pydantic reads True as 1, so a slip in an answer, an edit, a signal or a doubt's result would become an
amount that nobody chose.
"""

from collections.abc import Mapping
from typing import Any

from perdure.kernel.core.errors import InvalidInput

Schema = Mapping[str, Any]


def check_numbers(value: Any, schema: Schema, what: str) -> None:
    """Raise `InvalidInput` if the data has a boolean where its JSON Schema wants a number."""

    def check(part: Any, schemas: list[Any], path: tuple[str, ...]) -> None:
        options = [option for each in schemas for option in _options(each, schema)]
        if isinstance(part, bool) and _wants_number(options):
            where = f" for {'.'.join(path)}" if path else ""
            raise InvalidInput(f"{what} has true or false{where}, where a number is needed. Give a number.")
        if isinstance(part, dict):
            for key, item in part.items():
                check(item, [_of_value(each, key) for each in options], (*path, str(key)))
        elif isinstance(part, list | tuple | set | frozenset):
            for index, item in enumerate(part):
                check(item, [_of_item(each, index) for each in options], (*path, str(index)))

    check(value, [schema], ())


def has_boolean(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(has_boolean, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool)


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


def _of_value(schema: Schema, key: Any) -> Any:
    """The schema of an object's value. False stands for none, as in JSON Schema."""
    if schema.get("type", "object") != "object":
        return False
    return schema.get("properties", {}).get(
        key, schema.get("additionalProperties", "properties" not in schema)
    )


def _of_item(schema: Schema, index: int) -> Any:
    if schema.get("type", "array") != "array":
        return False
    leading = schema.get("prefixItems", ())
    return leading[index] if index < len(leading) else schema.get("items", True)
