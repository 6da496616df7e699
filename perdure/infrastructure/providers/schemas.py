"""JSON Schemas in the subsets that providers accept.

A translation may say less than the original, since the runtime validates against the original.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import unquote

from perdure.infrastructure.extras import warn_once
from perdure.infrastructure.providers import sanitize
from perdure.kernel.tools.tool import ToolSpec

Schema: TypeAlias = dict[str, Any]

# Definitions that each use the next one twice double in size at every level.
MAX_EXPANSIONS = 1_000
UNIONS = ("anyOf", "oneOf", "allOf")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
SCHEMA_VALUES = (
    *UNIONS,
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else"),
)
BOOKKEEPING = ("$defs", "definitions", "$schema", "$id", "discriminator")
STRICT_KEYWORDS = (
    "type",
    "properties",
    "required",
    "items",
    "anyOf",
    "enum",
    "const",
    "title",
    "description",
)


def offered(tools: Sequence[ToolSpec], provider: str, *, follows_references: bool) -> Iterator[ToolSpec]:
    """The tools with sendable names and schemas. One that cannot be offered does not take the rest down."""
    for tool in tools:
        if tool.native and tool.native.provider == provider:
            yield tool
            continue
        if tool.hosted:
            continue
        original = sanitize.data(tool.schema)
        inliner = _Inliner(original)
        schema = inliner.expand(original)
        if inliner.dangling:
            warn_once(f"The schema of the tool {tool.name} refers to {inliner.dangling}, which is not in it.")
        elif inliner.cut and follows_references and "$ref" not in original:
            schema = original
        if schema.get("type", "object") != "object":
            warn_once(f"The tool {tool.name} is not offered, because its arguments are not a JSON object.")
            continue
        yield ToolSpec(sanitize.name(tool.name), sanitize.text(tool.description), _one_object(schema))


def strict(schema: Mapping[str, Any], *, require_all: bool) -> Schema | None:
    """A schema that a provider can enforce, or None if that would rule out right answers."""
    original = sanitize.data(schema)
    inliner = _Inliner(original)
    flat = inliner.expand(original)
    if inliner.cut or inliner.dangling or "properties" not in flat:
        return None
    try:
        return _closed(flat, require_all)
    except _Open:
        return None


class _Open(Exception):
    """The schema allows keys or values that it does not list."""


class _Inliner:
    """Replaces each reference with its target, or with "anything" where it has to stop."""

    def __init__(self, root: Schema) -> None:
        self.cut = False
        self.dangling = ""
        self._root = root
        self._expansions = 0

    def expand(self, node: Schema, within: tuple[str, ...] = ("#",)) -> Schema:
        own = {key: value for key, value in node.items() if key not in (*BOOKKEEPING, "$ref")}
        own = _with_children(own, lambda child: self.expand(child, within))
        if "$ref" not in node:
            return own
        reference = str(node["$ref"])
        target = self._find(reference)
        self._expansions += 1
        if target is None:
            self.dangling = reference
            return own
        if reference in within or self._expansions > MAX_EXPANSIONS:
            self.cut = True
            return {key: target[key] for key in ("type", "title") if key in target} | own
        return self.expand(target, (*within, reference)) | own

    def _find(self, reference: str) -> Schema | None:
        start, *steps = unquote(reference).split("/")
        node: Any = self._root
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return node if start == "#" and isinstance(node, dict) else None


def _with_children(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy of the schema, with `change` applied to each schema directly inside it.

    Only keywords that hold schemas are followed, since a property or a default may be named like any of them.
    """

    def each(value: Any) -> Any:
        if isinstance(value, list):
            return [each(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    changed = dict(node)
    for key, value in node.items():
        if key in SCHEMA_MAPS and isinstance(value, dict):
            changed[key] = {name: each(child) for name, child in value.items()}
        elif key in SCHEMA_VALUES:
            changed[key] = each(value)
    return changed


def _one_object(schema: Schema) -> Schema:
    """The schema as one object.

    Providers refuse a union at the root, so its branches' properties are merged.
    """
    properties: Schema = {}
    required = list(schema.get("required") or ())
    for union in UNIONS:
        for branch in (_one_object(item) for item in schema.get(union, ()) if isinstance(item, dict)):
            for name, child in branch["properties"].items():
                other = properties.get(name, child)
                properties[name] = child if other == child else {"anyOf": [other, child]}
            required += branch.get("required", ()) if union == "allOf" else ()
    merged = {key: value for key, value in schema.items() if key not in UNIONS}
    merged |= {"type": "object", "properties": properties | (schema.get("properties") or {})}
    return merged | ({"required": list(dict.fromkeys(required))} if required else {})


def _closed(node: Schema, require_all: bool) -> Schema:
    """The schema in the strict subset, with other keywords moved to its description. Raises `_Open`."""
    node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    kind = node.get("type", [])
    kinds = kind if isinstance(kind, list) else [kind]
    if (
        not node.keys() & {"type", "anyOf", "enum", "const"}
        or node.keys() & {"allOf", "prefixItems", "patternProperties"}
        or ("object" in kinds and ("properties" not in node or node.pop("additionalProperties", False)))
        or ("array" in kinds and not isinstance(node.get("items"), dict))
    ):
        raise _Open
    closed = {key: value for key, value in node.items() if key in STRICT_KEYWORDS}
    closed = _with_children(closed, lambda child: _closed(child, require_all))
    if rest := {key: value for key, value in node.items() if key not in STRICT_KEYWORDS}:
        closed["description"] = (
            f"{node.get('description', '')} {json.dumps(rest, ensure_ascii=False)}".strip()
        )
    if "object" in kinds:
        # An optional field becomes required, not nullable: the original would refuse the null.
        closed["required"] = list(node["properties"] if require_all else node.get("required", ()))
        closed["additionalProperties"] = False
    return closed
