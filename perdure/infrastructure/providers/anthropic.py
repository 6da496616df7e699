"""Anthropic's Messages API."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from perdure.infrastructure.extras import warn_once
from perdure.infrastructure.providers import anthropic_hosted, sanitize, schemas
from perdure.infrastructure.providers.endpoint import Variables
from perdure.infrastructure.providers.errors import unavailable
from perdure.infrastructure.providers.model import StreamingModel, definition, present
from perdure.infrastructure.providers.pricing import Bill, Price
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.reply import ENDED_EARLY, Reply, json_object, origin, tool_use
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
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, StopReason

__all__ = ["AnthropicModel", "Price"]

# The API requires a limit, and thinking counts against it. Every current model accepts this one.
DEFAULT_MAX_TOKENS = 32_000
BREAKPOINT = {"type": "ephemeral"}
# How many blocks back from a breakpoint the API looks for a cached prefix.
CACHE_LOOKBACK = 20
STOPS = {
    "end_turn": StopReason.END,
    "stop_sequence": StopReason.END,
    "tool_use": StopReason.END,
    "max_tokens": StopReason.LENGTH,
    "model_context_window_exceeded": StopReason.LENGTH,
    "pause_turn": StopReason.PAUSE,
    "refusal": StopReason.REFUSAL,
}
DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class AnthropicModel(StreamingModel):
    """A Claude model. The key defaults to ANTHROPIC_API_KEY, and the base URL has no `/v1`."""

    _provider = "anthropic"
    _package = "anthropic"
    _client_classes: ClassVar[tuple[str, ...]] = ("AsyncAnthropic", "AsyncAnthropicBedrockMantle")
    _path = "/v1/messages"
    _variables = Variables(
        "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "https://api.anthropic.com"
    )
    _parts_refused = re.compile(
        r"bound to a different conversation|`(redacted_)?thinking` block"
        r"|srvtoolu_|server_tool_use|encrypted_(content|index)|[Cc]ontainer.*(expired|not found)"
    )
    _parts_suit_every_model = True
    _max_images = 100

    def _client(self, sdk: Any, **settings: Any) -> Any:
        # The runtime traces model calls, and the SDK's spans would count each one twice.
        return sdk.AsyncAnthropic(open_telemetry=False, **settings)

    def _enforceable(self, schema: Mapping[str, Any], *, with_tools: bool) -> schemas.Schema | None:
        return schemas.strict(schema, require_all=False)

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        options = prompt.options
        if options.temperature is not None:
            warn_once(f"The model {self.name} ignores temperature, which Anthropic's API refuses.")
        system = [{"type": "text", "text": prompt.system}] if prompt.system else []
        tools = [
            definition(tool)
            or present(name=tool.name, description=tool.description, input_schema=tool.schema)
            for tool in prompt.tools
        ]
        unpaired = anthropic_hosted.unpaired(prompt.transcript)
        messages = prompt.encoder.thread(
            anthropic_hosted.without(unpaired, prompt.transcript.messages), _messages, variant=unpaired
        )
        if options.cache:
            _mark_breakpoints([*tools, *system], messages.recent)
        output = {"type": "json_schema", "schema": prompt.schema} if prompt.schema else None
        return {
            "max_tokens": options.max_tokens or DEFAULT_MAX_TOKENS,
            "cache_control": BREAKPOINT if options.cache else None,
            "output_config": present(effort=options.effort, format=output),
            "container": anthropic_hosted.container(prompt.transcript),
            "tools": tools,
            "system": system,
            "messages": messages,
        }

    def _reader(self, options: GenerationOptions) -> "_Reader":
        return _Reader()


def _mark_breakpoints(head: Sequence[dict[str, Any]], messages: Sequence[dict[str, Any]]) -> None:
    """Add cache breakpoints for what the request's own one, at the end of the thread, would miss."""
    if head:
        # Every thread of an agent shares its tools and instructions.
        head[-1]["cache_control"] = BREAKPOINT
    if len(messages) > 2 and messages[-1]["role"] == "user":
        previous, *added = (message["content"] for message in messages[-3:])
        if sum(map(len, added)) >= CACHE_LOOKBACK:
            previous[-1]["cache_control"] = BREAKPOINT


def _messages(messages: Iterable[ChatMessage]) -> list[dict[str, Any]]:
    """The thread in Anthropic's format. A reply's results and the user's next words share one message."""
    wire: list[dict[str, Any]] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        if not wire or wire[-1]["role"] != role:
            wire.append({"role": role, "content": []})
        wire[-1]["content"] += map(_block, message.blocks)
    return wire


def _block(block: ContentBlock) -> dict[str, Any]:
    bound: dict[str, Any] = from_origin(block) or {}
    match block:
        case Text():
            return {"type": "text", "text": block.text, **bound}
        case Image():
            return {"type": "image", "source": _source(block)}
        case File():
            return {"type": "document", "source": _source(block), "title": block.name}
        case ToolUse():
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments, **bound}
        case ToolResult():
            result = {"type": "tool_result", "tool_use_id": block.call_id}
            return result | present(content=[*map(_block, block.content)], is_error=block.is_error or None)
        case Reasoning() if bound["type"] == "thinking":
            return {"type": "thinking", "thinking": block.text, **bound}
    return dict(bound)


def _source(block: Image | File) -> dict[str, str]:
    return {"type": "base64", "media_type": block.media_type, "data": sanitize.encoded(block)}


class _Reader:
    """Builds a `Reply` from the events of a Messages stream."""

    def __init__(self) -> None:
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._whole = False

    def feed(self, event: dict[str, Any]) -> str:
        match event.get("type"):
            case "message_start":
                self._update(event["message"], event["message"].get("usage"))
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self._whole = True
            case "content_block_start":
                block = event["content_block"]
                self._blocks[event["index"]] = block
                return str(block.get("text") or "")
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
        return ""

    def finish(self) -> Reply:
        reason = self._message.get("stop_reason")
        if not self._whole or not reason:
            raise unavailable(ENDED_EARLY)
        if reason not in STOPS:
            raise ModelError(
                f"stopped with {reason}, so its reply was discarded. If this goes on, simplify the schemas.",
                retryable=True,
            )
        blocks = [self._finished(index, runnable=reason == "tool_use") for index in sorted(self._blocks)]
        if reason == "refusal" and (why := self._message.get("stop_details", {}).get("explanation")):
            blocks.append(Text(f"\n\n{why}" if any(isinstance(block, Text) for block in blocks) else why))
        hosted = anthropic_hosted.uses(self._blocks.values())
        return Reply(blocks, STOPS[reason], self._bill(), self._message.get("model", ""), hosted)

    def _update(self, message: dict[str, Any], usage: dict[str, Any] | None) -> None:
        # Counts are totals so far, and a null one has not changed.
        self._message |= present(**message)
        self._usage |= present(**usage or {})

    def _extend(self, index: int, delta: dict[str, Any]) -> str:
        block = self._blocks[index]
        if delta["type"] == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        elif name := DELTA_FIELDS.get(delta["type"]):
            self._pieces[index][name].append(delta[name])
        return str(delta["text"]) if delta["type"] == "text_delta" else ""

    def _finished(self, index: int, *, runnable: bool) -> ContentBlock:
        block = self._blocks[index]
        for name, pieces in self._pieces[index].items():
            block[name] = (block.get(name) or "") + "".join(pieces)
        raw = block.pop("partial_json", "")
        match block["type"]:
            case "text":
                return Text(block.get("text", ""), origin(bound=present(citations=block.get("citations"))))
            case "thinking":
                # Thinking that was cut off has no signature, and is refused without one.
                text = block.pop("thinking", "")
                return Reasoning(text, origin(bound=block if block.get("signature") else None))
            case "redacted_thinking":
                return Reasoning("", origin(bound=block))
            case "tool_use":
                rest = {key: block[key] for key in block if key not in ("type", "id", "name", "input")}
                source = origin(id=block.get("id"), bound=present(**rest))
                return tool_use(block["name"], raw or block.get("input") or "", whole=runnable, origin=source)
        if raw:
            block["input"] = json_object(raw)
        bound = None if raw and block["input"] is None else block
        return ProviderPart(origin(bound=bound, container=self._message.get("container", {}).get("id")))

    def _bill(self) -> Bill | None:
        counts = self._usage
        if not counts:
            return None
        read = counts.get("cache_read_input_tokens", 0)
        written = counts.get("cache_creation_input_tokens", 0)
        # Anthropic's input count leaves both out.
        total = counts.get("input_tokens", 0) + read + written
        return Bill(
            Usage(int(total), int(counts.get("output_tokens", 0)), read, written),
            {
                "cache_write_1h_tokens": counts.get("cache_creation", {}).get("ephemeral_1h_input_tokens"),
                "web_searches": counts.get("server_tool_use", {}).get("web_search_requests"),
            },
            {key: counts.get(key) for key in ("service_tier", "speed", "inference_geo")},
        )
