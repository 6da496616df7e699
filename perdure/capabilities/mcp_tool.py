"""One tool of an MCP server: its name, its schema and its results."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.agents.signature import portable
from perdure.capabilities.mcp_link import Link, MCPToolError, Server
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.core.errors import InvalidInput, OutcomeUnknown
from perdure.kernel.tools.tool import Approval, Effect, ToolContext, ToolRules, ToolSpec

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def validator(schema: Mapping[str, Any]) -> Any:
    """Raises if the schema is unusable. No reference is ever fetched."""
    from jsonschema import Draft202012Validator, validators  # type: ignore[import-untyped]
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    kind = validators.validator_for(schema, Draft202012Validator)
    kind.check_schema(schema)
    registry: Registry[Any] = Registry()
    root = DRAFT202012.create_resource(schema)
    for reference in _references(schema):
        registry.resolver_with_root(root).lookup(reference)
    return kind(schema, registry=registry)


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _references(child)


class MCPTool:
    """The kernel's `Tool`. The link keeps the `timeout`, so time spent connecting puts no call in doubt."""

    def __init__(
        self,
        listed: Any,
        prefix: str,
        rules: ToolRules,
        approval: Approval | None,
        timeout: float,
        server: Server,
        link: Callable[[], Link],
    ) -> None:
        self.spec = ToolSpec(portable(prefix + listed.name), listed.description or "", listed.input_schema)
        self.rules, self._approval, self._timeout = rules, approval, timeout
        self._name, self._server, self._link = listed.name, server, link
        self._validator = validator(listed.input_schema)

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        plain: dict[str, Any] = to_jsonable_python(arguments)
        if error := next(self._validator.iter_errors(plain), None):
            raise InvalidInput(f"{error.json_path}: {error.message[-500:]}")
        return plain

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        return self._approval

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        repeatable = self.rules.effect is not Effect.ONCE
        result = await self._link().call(self._name, arguments, self._timeout, repeatable)
        parts = [self._part(block) for block in result.content]
        text = "\n".join(part.text for part in parts if isinstance(part, Text))
        if result.is_error:
            raise MCPToolError(self._server.masked(text, every=True) or "The server gave no reason.")
        data = self._masked(result.structured_content)
        if not all(isinstance(part, Text) for part in parts):
            return parts if data is None or text else [*parts, Text(json.dumps(data, ensure_ascii=False))]
        if data is None or (isinstance(data, dict) and list(data.values()) == [text]):
            return text
        # The official SDK wraps whatever is not an object like this.
        return data["result"] if isinstance(data, dict) and list(data) == ["result"] else data

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        raise OutcomeUnknown

    def _masked(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self._masked(key): self._masked(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self._masked, data))
        return self._server.masked(data) if isinstance(data, str) else data

    def _part(self, block: Any) -> Text | Image | File:
        item = getattr(block, "resource", block)
        if hasattr(item, "text"):
            return Text(self._server.masked(item.text))
        if block.type == "resource_link":
            return Text(self._server.masked(f"Resource {block.name}: {block.uri}"))
        media_type = item.mime_type or "application/octet-stream"
        try:
            data = base64.b64decode(item.blob if hasattr(item, "blob") else item.data)
        except ValueError:
            return Text(f"(The server sent {media_type} that is not valid base64.)")
        return Image(data, media_type) if media_type in _PICTURES else File(data, media_type)
