"""Checks a tool's arguments against a JSON Schema."""

from collections.abc import Mapping
from typing import Any

from pydantic import SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from perdure.kernel.core.errors import InvalidInput


def validator(schema: Mapping[str, Any]) -> Any:
    """A validator for a JSON Schema. Raises if the schema is unusable. No reference is ever fetched."""
    import jsonschema_rs  # it reads patterns as ECMAScript does, as the standard says, and `re` cannot

    return jsonschema_rs.validator_for(dict(schema), validate_formats=False, offline=True)


def validated(arguments: Mapping[str, Any], validator: Any) -> dict[str, Any]:
    """The arguments as JSON data. Raises `InvalidInput` unless they meet the validator's schema."""
    plain = as_json(arguments)
    if error := next(validator.iter_errors(plain), None):
        # The message quotes the value.
        has_secret = plain != to_jsonable_python(arguments)
        rule = error.schema_path[-1] if error.schema_path else "rules"
        why = f"it does not meet the schema's {rule}" if has_secret else error.message[-500:]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        raise InvalidInput(f"${path}: {why}")
    return plain


def as_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = to_jsonable_python(_revealed(arguments))
    return plain


def children(data: Any) -> list[Any]:
    """The values directly inside a JSON object or array."""
    if isinstance(data, dict):
        return list(data.values())
    return data if isinstance(data, list) else []


def _revealed(value: Any) -> Any:
    """The value with its secrets in the clear, for the tool. Pydantic would give asterisks."""
    if isinstance(value, SecretStr | SecretBytes):
        return value.get_secret_value()
    if isinstance(value, Mapping):
        return {key: _revealed(item) for key, item in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list | tuple) else value
