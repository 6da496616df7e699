"""What a question expects, in words, and how a typed answer is read."""

from collections.abc import Mapping
from typing import Any

from perdure.agents.arriving import from_json, from_keyboard
from perdure.serving.cli import wording

Schema = Mapping[str, Any]

MAX_DEPTH = 4
"""The levels of a type that are spelled out. A type may contain itself, and more would not fit a line."""

_WORDS = {"string": "text", "boolean": "true or false"}


def read(typed: str, schema: Schema | None) -> Any:
    """A typed answer as a value: the text itself if the schema wants a string, and otherwise JSON or text."""
    kinds = {str(each.get("type")) for each in (schema or {}).get("anyOf", [schema or {}])}
    if kinds == {"string"} or (kinds == {"string", "null"} and typed != "null"):
        return from_json(typed)
    return from_keyboard(typed)


def expected(schema: Schema) -> str:
    """Describe in one line the answers that fit a JSON Schema."""
    return _words(schema, schema.get("$defs", {}), MAX_DEPTH)


def _words(schema: Any, named: Schema, depth: int) -> str:
    if not depth or not isinstance(schema, Mapping):
        return "..."
    if "$ref" in schema:
        schema = named.get(schema["$ref"].rpartition("/")[2], {})
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " or ".join(map(wording.literal, values))
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_words(each, named, depth - 1) for each in choices)
    if fields := schema.get("properties"):
        pairs = (
            f"{wording.literal(name)}: {_words(each, named, depth - 1)}"
            + ("" if name in schema.get("required", ()) else " (optional)")
            for name, each in fields.items()
        )
        return "{" + ", ".join(pairs) + "}"
    if schema.get("items"):
        return f"[{_words(schema['items'], named, depth - 1)}, ...]"
    kind = str(schema.get("format") or schema.get("type") or "any JSON or text")
    return _WORDS.get(kind, kind)
