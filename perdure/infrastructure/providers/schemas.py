"""JSON Schemas in the subsets that providers accept.

A translation may say less than the original, since the runtime validates against the original.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeAlias
from urllib.parse import unquote

from perdure.infrastructure.extras import warn_once
from perdure.infrastructure.providers import sanitize
from perdure.kernel.core.content import ToolUse
from perdure.kernel.core.decimals import unrounded
from perdure.kernel.tools.tool import ToolSpec

Schema: TypeAlias = dict[str, Any]

# Definitions that each use the next one twice double in size at every level.
MAX_EXPANSIONS = 1_000
UNIONS = ("anyOf", "oneOf", "allOf")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
SCHEMA_VALUES = (
    *UNIONS,
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "contains"),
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


@dataclass(frozen=True, slots=True)
class OfferedTool(ToolSpec):
    """A tool as a provider is shown it."""

    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """For each name of an argument that providers refuse, the one that is sent.

    A stand-in ends in a digest of the real name, so it means the same at any depth.
    """


def stand_ins(tools: Sequence[ToolSpec]) -> dict[str, Mapping[str, str]]:
    """Those of the offered tools, by the name that each tool is offered under."""
    return {tool.name: tool.stand_ins for tool in tools if isinstance(tool, OfferedTool) and tool.stand_ins}


def with_real_names(call: ToolUse, tools: Sequence[ToolSpec], offered: Sequence[ToolSpec]) -> ToolUse:
    """A model's call of an offered tool, with the real names of it and its arguments, and every digit."""
    name = next((tool.name for tool in tools if sanitize.name(tool.name) == call.name), call.name)
    real = {stand_in: real for real, stand_in in stand_ins(offered).get(call.name, {}).items()}
    schema = next((tool.schema for tool in tools if tool.name == name), {})
    return replace(call, name=name, arguments=unrounded(sanitize.renamed(call.arguments, real), schema))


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
        schema = _with_plain_arrays(_one_object(schema))
        names = {name: sanitize.name(name) for name in _refused_names(schema)}
        yield OfferedTool(
            sanitize.name(tool.name),
            sanitize.text(tool.description),
            _with_stand_ins(schema, names) if names else schema,
            stand_ins=names,
        )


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


def _with_plain_arrays(node: Schema) -> Schema:
    """The schema with one schema of `items` for each array, as OpenAI demands. A tuple's order is told."""
    node = _with_children(node, _with_plain_arrays)
    # Older drafts write a tuple as a list of `items`.
    is_old = isinstance(node.get("items"), list)
    places = node.pop("items" if is_old else "prefixItems", None)
    rest = node.pop("additionalItems", None) if is_old else node.get("items")
    if places and isinstance(places, list):
        kinds = [*places, *([rest] if isinstance(rest, dict) else [])]
        kinds = [kind for at, kind in enumerate(kinds) if kind not in kinds[:at]]
        node["items"] = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
        if rest is False:
            node.setdefault("maxItems", len(places))
        if len(kinds) > 1:
            node = _told(node, f"The items, in order: {json.dumps(places, ensure_ascii=False)}")
    elif rest is not None or "array" in _kinds(node):
        node["items"] = rest if isinstance(rest, dict) else {}
    return node


def _refused_names(schema: Schema) -> list[str]:
    """The names of properties, at any depth, that a provider would refuse."""
    names: list[str] = []

    def visit(node: Schema) -> Schema:
        names.extend(node["properties"] if isinstance(node.get("properties"), dict) else ())
        return _with_children(node, visit)

    visit(schema)
    return [name for name in names if not sanitize.ARGUMENT_NAME.fullmatch(name)]


def _with_stand_ins(node: Schema, names: Mapping[str, str]) -> Schema:
    """The schema with those properties renamed, wherever it names them."""
    node = _with_children(node, lambda child: _with_stand_ins(child, names))
    for key, value in list(node.items()):
        if key == "properties" and isinstance(value, dict):
            # The real name may be all that says what the argument is for.
            node[key] = {
                names.get(name, name): _told(child, f"Stands for {name}.") if name in names else child
                for name, child in value.items()
            }
        elif key == "required" and isinstance(value, list):
            node[key] = [names.get(str(name), name) for name in value]
        elif key in ("default", "examples", "const", "enum"):
            node[key] = sanitize.renamed(value, names)
        elif key == "$ref":
            steps = unquote(str(value)).split("/")
            if names.keys() & steps:
                node[key] = "/".join(
                    names.get(step, step) if before == "properties" else step
                    for before, step in pairwise(["", *steps])
                )
    return node


def _told(node: Schema | bool, words: str) -> Schema:
    """The schema, with these words at the end of its description."""
    node = node if isinstance(node, dict) else {}
    return node | {"description": f"{node.get('description', '')} {words}".strip()}


def _kinds(node: Schema) -> list[Any]:
    kind = node.get("type", [])
    return kind if isinstance(kind, list) else [kind]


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
    kinds = _kinds(node)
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
