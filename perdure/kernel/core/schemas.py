"""What a JSON Schema says of each place in some data. One from an MCP server may have anything in it.

As in JSON Schema itself, True is the schema that allows every value, and False the one that allows none.
"""

from collections.abc import Iterable, Mapping
from typing import Any

Schema = Mapping[str, Any]


def alternatives(schemas: Iterable[Any], root: Schema) -> list[Schema]:
    """All that these schemas allow, with unions taken apart and references followed."""
    # Each once, or those of a recursive union would multiply at every level of the data.
    found = {id(option): option for each in schemas for option in _alternatives(each, root, ())}
    return list(found.values())


def _alternatives(schema: Any, root: Schema, followed: tuple[str, ...]) -> list[Schema]:
    if not isinstance(schema, Mapping):
        return [{}] if schema else []
    if (reference := keyword(schema, "$ref", str)) and reference not in followed:
        target = keyword(root, "$defs", Mapping).get(reference.rpartition("/")[2], {})
        return _alternatives(target, root, (*followed, reference))
    if union := keyword(schema, "anyOf", list) or keyword(schema, "oneOf", list):
        return [option for each in union for option in _alternatives(each, root, followed)]
    return [schema]


def of_field(schema: Schema, name: Any) -> Any:
    """The schema of one value of an object."""
    if not may_be(schema, "object"):
        return False
    if "properties" in schema:
        return keyword(schema, "properties", Mapping).get(name, schema.get("additionalProperties", False))
    patterned = list(keyword(schema, "patternProperties", Mapping).values())
    return schema.get("additionalProperties", {"anyOf": patterned} if patterned else True)


def field_of(root: Schema, name: str) -> Schema:
    """As `of_field`, as a whole schema that has the definitions to which it refers."""
    return {"anyOf": [of_field(root, name)], "$defs": keyword(root, "$defs", Mapping)}


def of_item(schema: Schema, index: int) -> Any:
    """The schema of one item of an array."""
    if not may_be(schema, "array"):
        return False
    leading = keyword(schema, "prefixItems", list)
    return leading[index] if index < len(leading) else schema.get("items", True)


def named_types(schema: Schema) -> list[Any]:
    """A schema may name one type, a list of them, or none."""
    return keyword(schema, "type", list) or ([schema["type"]] if "type" in schema else [])


def may_be(schema: Schema, type: str) -> bool:
    return "type" not in schema or type in named_types(schema)


def keyword(schema: Schema, name: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is missing or of another kind."""
    value = schema.get(name)
    if isinstance(value, kind):
        return value
    return {} if kind is Mapping else kind()
