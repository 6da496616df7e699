"""OpenAI's Responses API, with nothing stored at OpenAI."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

from perdure.infrastructure.providers import openai_native, sanitize, schemas
from perdure.infrastructure.providers.endpoint import Variables
from perdure.infrastructure.providers.errors import rejected, unavailable
from perdure.infrastructure.providers.model import StreamingModel, definition, present
from perdure.infrastructure.providers.pricing import Bill, Price
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.reply import ENDED_EARLY, Reply, origin, tool_use
from perdure.infrastructure.providers.transcript import from_origin
from perdure.kernel.core.content import (
    ChatMessage,
    ContentBlock,
    File,
    Image,
    ProviderPart,
    Reasoning,
    Text,
    ToolResult,
    ToolUse,
)
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, StopReason

__all__ = ["OpenAIModel", "Price"]


class OpenAIModel(StreamingModel):
    """An OpenAI model. The key defaults to OPENAI_API_KEY, and the base URL ends in `/v1`."""

    _provider = "openai"
    _package = "openai"
    _client_classes = ("AsyncOpenAI",)
    _path = "/responses"
    _variables = Variables("OPENAI_BASE_URL", ("OPENAI_API_KEY",), "https://api.openai.com/v1")
    _parts_refused = re.compile(
        r"encrypted.content|provided without its required|Item with id|container.*(expired|not found)",
        re.IGNORECASE,
    )

    def _client(self, sdk: Any, **settings: Any) -> Any:
        return sdk.AsyncOpenAI(**settings)

    def _enforceable(self, schema: Mapping[str, Any], *, with_tools: bool) -> schemas.Schema | None:
        return schemas.strict(schema, require_all=True)

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        output = {"type": "json_schema", "name": "answer", "strict": True, "schema": prompt.schema}
        native = {tool.name for tool in prompt.tools if tool.native and not tool.hosted}
        return {
            "store": False,
            "max_output_tokens": prompt.options.max_tokens,
            "temperature": prompt.options.temperature,
            "reasoning": present(effort=prompt.options.effort),
            "text": {"format": output} if prompt.schema else None,
            # Left unsaid, strict is attempted, and it makes every optional argument required.
            "tools": [
                definition(tool)
                or present(
                    type="function",
                    name=tool.name,
                    description=tool.description,
                    parameters=tool.schema,
                    strict=False,
                )
                for tool in prompt.tools
            ],
            "include": openai_native.includes(definition(tool).get("type") for tool in prompt.tools),
            "instructions": prompt.system,
            "input": prompt.encoder.thread(prompt.transcript.messages, partial(_items, native)),
        }

    def _reader(self, options: GenerationOptions) -> "_Reader":
        return _Reader(options.max_tokens)


def arguments_text(call: ToolUse) -> str:
    return json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":"))


def result_text(result: ToolResult) -> str:
    """A tool's result as text. OpenAI's formats have no flag for a failure, so the text has to say it."""
    return f"Error: {result.text}" if result.is_error else result.text


def _items(native: Set[str], messages: Sequence[ChatMessage]) -> Iterator[dict[str, Any]]:
    """`native` names the tools that OpenAI defines and we run."""
    calls: dict[str, dict[str, Any]] = {}
    for message in messages:
        if message.role == "user":
            yield {"role": "user", "content": [_part(block) for block in message.blocks]}
            continue
        for block in message.blocks:
            if isinstance(block, ToolUse):
                calls[block.id] = _call(block, native=block.name in native)
                yield calls[block.id]
            elif isinstance(block, ToolResult):
                yield _output(calls.get(block.call_id, {"type": "function_call"}), block)
            else:
                yield _item(block)


def _call(call: ToolUse, *, native: bool) -> dict[str, Any]:
    """The item for an earlier tool call.

    A native call goes back as a function's if another provider made it, it was cut off, or its tool is gone.
    """
    kind = from_origin(call, "item")
    bound = from_origin(call) or {}
    if kind and native and call.arguments:
        return openai_native.call_item(kind, call) | bound
    item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments_text(call)}
    return item if kind else item | bound


def _output(call: Mapping[str, Any], result: ToolResult) -> dict[str, Any]:
    text = result_text(result)
    media = [_part(part) for part in result.content if not isinstance(part, Text)]
    output = ([_part(Text(text))] if text else []) + media if media else text
    item = {"type": f"{call['type']}_output", "call_id": result.call_id, "output": output}
    return item | present(caller=call.get("caller")) | openai_native.output_fields(call, result)


def _item(block: ContentBlock) -> dict[str, Any]:
    bound: dict[str, Any] = from_origin(block) or {}
    if not isinstance(block, Text):
        return bound
    message = present(type="message", role="assistant", phase=from_origin(block, "phase"))
    if not bound:
        return message | {"content": block.text}
    return message | bound | {"content": [{"type": "output_text", "text": block.text, "annotations": []}]}


def _part(block: ContentBlock) -> dict[str, Any]:
    if isinstance(block, Image):
        return {"type": "input_image", "image_url": sanitize.data_url(block), "detail": "auto"}
    if isinstance(block, File):
        return {"type": "input_file", "filename": block.name, "file_data": sanitize.data_url(block)}
    assert isinstance(block, Text)
    return {"type": "input_text", "text": block.text}


class _Reader:
    """Builds a `Reply` from the events of a Responses stream."""

    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens
        self._begun: list[dict[str, Any]] = []
        self._done: list[tuple[int, dict[str, Any]]] = []
        self._response: dict[str, Any] | None = None
        self._cut = False

    def feed(self, event: dict[str, Any]) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return str(event["delta"])
            case "response.output_item.added":
                self._begun.append(event["item"] | {"status": "incomplete"})
            case "response.output_item.done":
                self._done.append((event.get("output_index", len(self._done)), event["item"]))
            case "response.completed" | "response.incomplete":
                self._response = event["response"]
                self._cut = event["type"] == "response.incomplete"
            case "response.failed":
                raise rejected(event["response"].get("error"))
            case "error":
                raise rejected(event)
        return ""

    def finish(self) -> Reply:
        response = self._response
        if response is None:
            raise unavailable(ENDED_EARLY)
        # The best copy of each item is the one in its `done` event. The first copy is partial.
        copies = (
            dict(enumerate(self._begun)) | dict(enumerate(response.get("output") or ())) | dict(self._done)
        )
        items = [copies[index] for index in sorted(copies)]
        stop = self._stop(response, items)
        # An item's id is refused without the reasoning that came before it, so all go back or none do.
        replayable = all(_replayable(item) for item in items if item["type"] == "reasoning")
        whole = stop is StopReason.END
        ours = [openai_native.is_client_call(item, items) for item in items]
        replayable = replayable and (whole or not any(ours))
        blocks = [
            _block(item, whole=whole, replayable=replayable, ours=own)
            for item, own in zip(items, ours, strict=True)
        ]
        hosted = [
            item["type"].removesuffix("_call")
            for item, block in zip(items, blocks, strict=True)
            if isinstance(block, ProviderPart) and item["type"].endswith("_call")
        ]
        return Reply(
            blocks, stop, _bill(response, hosted.count("web_search")), response.get("model") or "", hosted
        )

    def _stop(self, response: dict[str, Any], items: list[dict[str, Any]]) -> StopReason:
        parts = [part for item in items if item["type"] == "message" for part in item.get("content") or ()]
        filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
        if filtered or any(part["type"] == "refusal" for part in parts):
            return StopReason.REFUSAL
        # llama.cpp calls a reply completed even when the limit cut it off.
        spent = (response.get("usage") or {}).get("output_tokens") or 0
        at_limit = self._max_tokens is not None and spent >= self._max_tokens
        return StopReason.LENGTH if self._cut or at_limit else StopReason.END


def _replayable(reasoning: dict[str, Any]) -> bool:
    """Whether a reasoning item can be sent back.

    Nothing is stored at OpenAI, so it must carry its content.
    """
    has_body = reasoning.get("encrypted_content") or reasoning.get("content")
    return bool(has_body) and reasoning.get("status") != "incomplete"


def _block(item: dict[str, Any], *, whole: bool, replayable: bool, ours: bool) -> ContentBlock:
    def bound(*without: str) -> dict[str, Any] | None:
        return {k: v for k, v in item.items() if k not in without and v is not None} if replayable else None

    def joined(field: str, separator: str = "") -> str:
        return separator.join(part.get("text") or part.get("refusal") or "" for part in item.get(field) or ())

    if ours:
        rest = bound("type", "call_id", "name", "status", "created_by", openai_native.CALLS[item["type"]])
        source = origin(id=item.get("call_id"), item=item["type"], bound=rest)
        # Such a call is "in_progress" until the client has run it.
        whole = whole and item.get("status") != "incomplete"
        return tool_use(*openai_native.read_call(item), whole=whole, origin=source)
    match item["type"]:
        case "message":
            rest = bound("type", "role", "content", "phase")
            cited = [each for part in item.get("content") or () for each in part.get("annotations") or ()]
            return Text(joined("content"), origin(phase=item.get("phase"), citations=cited, bound=rest))
        case "reasoning":
            return Reasoning(joined("summary", "\n\n") or joined("content"), origin(bound=bound()))
        case "function_call":
            source = origin(
                id=item.get("call_id"), bound=bound("type", "call_id", "name", "arguments", "status")
            )
            whole = whole and item.get("status") in (None, "completed")
            return tool_use(item.get("name"), item.get("arguments"), whole=whole, origin=source)
    # Nulls stay, since some are required, such as a code interpreter's `outputs`.
    part = {key: value for key, value in item.items() if key != "created_by"}
    return ProviderPart(origin(bound=part if replayable else None))


def _bill(response: dict[str, Any], searches: int) -> Bill | None:
    if not (counts := response.get("usage")):
        return None
    cache = counts.get("input_tokens_details") or {}
    tokens = (
        counts.get("input_tokens"),
        counts.get("output_tokens"),
        cache.get("cached_tokens"),
        cache.get("cache_write_tokens"),
    )
    usage = Usage(*(int(count or 0) for count in tokens))
    return Bill(usage, {"web_searches": searches}, {"service_tier": response.get("service_tier")})
