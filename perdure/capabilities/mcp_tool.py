"""One tool of an MCP server: its name, its schema and its results."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from perdure.agents.signature import portable
from perdure.capabilities.mcp_connection import Connection, Server
from perdure.capabilities.mcp_failures import reported_failure
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.core.errors import InvalidInput, OutcomeUnknown
from perdure.kernel.tools.tool import Approval, Effect, ToolContext, ToolRules, ToolSpec

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_UNMISTAKABLE = 32
"""Base64 of this length does not occur in other text by chance."""


def validator(schema: Mapping[str, Any]) -> Any:
    """A validator for a JSON Schema. Raises if the schema is unusable. No reference is ever fetched."""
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


def _children(data: Any) -> list[Any]:
    """The values directly inside a JSON object or array."""
    if isinstance(data, dict):
        return list(data.values())
    return data if isinstance(data, list) else []


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in _children(node):
        yield from _references(child)


def _revealed(value: Any) -> Any:
    """The value with its secrets in the clear, for the server. Pydantic would send asterisks."""
    if isinstance(value, SecretStr | SecretBytes):
        return value.get_secret_value()
    if isinstance(value, Mapping):
        return {key: _revealed(item) for key, item in value.items()}
    return [_revealed(item) for item in value] if isinstance(value, list | tuple) else value


class MCPTool:
    """A server's tool as a `Tool`. Its timeout starts once connected, so connecting puts no call in doubt."""

    def __init__(
        self,
        listed: Any,
        prefix: str,
        rules: ToolRules,
        approval: Approval | None,
        timeout: float,
        server: Server,
        connection: Callable[[], Connection],
    ) -> None:
        self.spec = ToolSpec(portable(prefix + listed.name), listed.description or "", listed.input_schema)
        self.rules = rules
        self._approval = approval
        self._timeout = timeout
        self._name = listed.name
        self._server = server
        self._connection = connection
        self._validator = validator(listed.input_schema)

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        plain: dict[str, Any] = to_jsonable_python(_revealed(arguments))
        if error := next(self._validator.iter_errors(plain), None):
            # The message quotes the value.
            has_secret = plain != to_jsonable_python(arguments)
            why = f"it does not meet the schema's {error.validator}" if has_secret else error.message[-500:]
            raise InvalidInput(f"{error.json_path}: {why}")
        return plain

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        return self._approval

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        repeatable = self.rules.effect is not Effect.ONCE
        on_progress = partial(self._report, ctx) if ctx.on_progress else None
        result = await self._connection().call(self._name, arguments, self._timeout, repeatable, on_progress)
        if result.is_error:
            texts = [part.text for part in map(self._part, result.content) if isinstance(part, Text)]
            reason = self._server.masked("\n".join(texts), every=True)
            raise reported_failure(reason or "The server gave no reason.")
        attached = [encoded for block in result.content if (encoded := _encoded(block))]
        parts = [self._part(block, attached) for block in result.content]
        return _value(parts, self._cleaned(result.structured_content, attached))

    async def _report(
        self, ctx: ToolContext[Any], progress: float, total: float | None, message: str | None
    ) -> None:
        count = f"{progress:g} of {total:g}" if total else f"{progress:g}"
        ctx.progress(self._server.masked(message or count, every=True), progress / total if total else None)

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        raise OutcomeUnknown

    def _cleaned(self, data: Any, attached: Sequence[str]) -> Any:
        """The data without secrets, and without a second copy, in base64, of what is `attached`."""
        if isinstance(data, dict):
            return {self._server.masked(key): self._cleaned(value, attached) for key, value in data.items()}
        if isinstance(data, list):
            return [self._cleaned(each, attached) for each in data]
        if not isinstance(data, str):
            return data
        for encoded in attached:
            if data == encoded or len(encoded) >= _UNMISTAKABLE:
                data = data.replace(encoded, "(attached)")
        return self._server.masked(data)

    def _part(self, block: Any, attached: Sequence[str] = ()) -> Text | Image | File:
        item = getattr(block, "resource", block)
        if hasattr(item, "text"):
            return Text(self._cleaned(item.text, attached))
        if block.type == "resource_link":
            return Text(self._server.masked(f"Resource {block.name}: {block.uri}"))
        media_type = item.mime_type or "application/octet-stream"
        try:
            data = base64.b64decode(_encoded(block))
        except ValueError:
            return Text(f"(The server sent {media_type} that is not valid base64.)")
        return Image(data, media_type) if media_type in _PICTURES else File(data, media_type)


def _encoded(block: Any) -> str:
    """The base64 of an image, a sound or a file. Other blocks have none."""
    item = getattr(block, "resource", block)
    return str(getattr(item, "blob", None) or getattr(item, "data", ""))


def _value(parts: list[Text | Image | File], data: Any) -> Any:
    """A result's blocks and structured data as one value, in which nothing is lost or said twice."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    if len(texts) < len(parts):
        if data is None or any(_parsed(each) == data for each in texts):
            return parts
        return [*parts, Text(json.dumps(data, ensure_ascii=False))]
    text = "\n".join(texts)
    if data is None or (isinstance(data, dict) and list(data.values()) == [text]):
        return text
    held = set(map(_canonical, _values_in(data))) if texts else set()
    new = [each for each in texts if each.strip() and held.isdisjoint(map(_canonical, (each, _parsed(each))))]
    if new:
        # One more key leaves the data where a workflow or a script looks for it.
        fields = data if isinstance(data, dict) and "_text" not in data else {"result": data}
        return {"_text": "\n".join(new), **fields}
    # The official SDK wraps whatever is not an object like this.
    return data["result"] if isinstance(data, dict) and list(data) == ["result"] else data


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _values_in(data: Any) -> Iterator[Any]:
    yield data
    for child in _children(data):
        yield from _values_in(child)
