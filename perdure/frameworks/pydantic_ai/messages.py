"""Pydantic AI's messages as ours, and back."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.usage import RequestUsage, RunUsage

from perdure.infrastructure.providers.pydantic_ai import STOPS, bill_of, block_of, messages_as_json, stop_of
from perdure.infrastructure.providers.reply import tool_use
from perdure.kernel.core.content import (
    ChatMessage,
    ContentBlock,
    File,
    Image,
    Origin,
    ProviderPart,
    Reasoning,
    Text,
    ToolResult,
    ToolUse,
)
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import LLMResponse, StopReason

OURS = "pydantic-ai-agent"
"""The provider in the `Origin` of blocks that hold Pydantic AI's own fields."""

_NO_ORIGIN = Origin(OURS)
_FINISH_REASONS = {stop: reason for reason, stop in STOPS.items()}


# Replies, which are recorded.


def reply_of(response: ModelResponse) -> LLMResponse:
    """The response as blocks, which hold all that `response_from` needs to make it again."""
    stop = stop_of(response)
    fields = ModelMessagesTypeAdapter.dump_python([response], mode="json", exclude_none=True)[0]
    blocks = [_recorded_block(part, whole=stop is StopReason.END) for part in fields.pop("parts")]
    fields["usage"] = {name: count for name, count in fields["usage"].items() if count}
    blocks.append(ProviderPart(Origin(OURS, {"response": fields})))
    bill = bill_of(response)
    usage = replace(bill.usage, cost=bill.cost) if bill else Usage(cost=None)
    return LLMResponse(tuple(blocks), stop, usage, response.model_name or "")


def _recorded_block(part: dict[str, Any], *, whole: bool) -> ContentBlock:
    block: Any = block_of({"args": None, **part} if "tool_name" in part else part, {}, whole=whole)
    data = {"bound": block.origin.data["bound"]}
    if isinstance(block, ToolUse):
        data["is_text"] = isinstance(part.get("args"), str)
        return replace(block, id=part["tool_call_id"], origin=Origin(OURS, data))
    recorded: ContentBlock = replace(block, origin=Origin(OURS, data))
    return recorded


def response_from(reply: LLMResponse) -> ModelResponse:
    """Middleware or a test's model may have made the reply, and it then has only blocks."""
    used = reply.usage
    response = native([ChatMessage("assistant", reply.blocks)])[0]
    assert isinstance(response, ModelResponse)
    if not response.usage.has_values():
        response.usage = RequestUsage(input_tokens=used.input_tokens, output_tokens=used.output_tokens)
    response.finish_reason = _FINISH_REASONS.get(reply.stop, response.finish_reason)  # type: ignore[assignment]
    return response


def usage_of(used: RequestUsage | RunUsage) -> Usage:
    cost = None if used.cost is None else float(used.cost)
    return Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens, cost)


# From the thread to Pydantic AI.


def native(messages: Sequence[ChatMessage]) -> list[ModelMessage]:
    """Messages of the thread, whichever agent or model made them."""
    if not messages:
        return []
    data = list(messages_as_json([_readable(each) for each in messages]))
    replies = (each for each in messages if each.role == "assistant")
    for response in data:
        if response["kind"] == "response":
            _add_own_fields(response, next(replies))
    return ModelMessagesTypeAdapter.validate_json(json.dumps(data))


def _own(block: ContentBlock) -> Any:
    origin = getattr(block, "origin", None)
    return origin.data if origin and origin.provider == OURS else {}


def _readable(message: ChatMessage) -> ChatMessage:
    """The message without what only another provider understands, and with the runtime's notes."""
    blocks: list[ContentBlock] = []
    for block in message.blocks:
        if isinstance(block, ToolResult):
            blocks.append(replace(block, content=block.shown))
        elif _own(block).get("bound"):
            blocks.append(block)
        elif isinstance(block, Text | ToolUse):
            blocks.append(replace(block, origin=None))
        elif isinstance(block, Image | File) and message.role != "assistant":
            blocks.append(block)
    return replace(message, blocks=tuple(blocks))


def _add_own_fields(response: dict[str, Any], reply: ChatMessage) -> None:
    for block in reply.blocks:
        response.update(_own(block).get("response", ()))
    calls = (part for part in response["parts"] if part["part_kind"] == "tool-call")
    for part, call in zip(calls, reply.calls, strict=True):
        # Pydantic validates JSON text by other rules than a dict.
        if _own(call).get("is_text") and call.arguments is not None:
            part["args"] = json.dumps(call.arguments, ensure_ascii=False)


def prompt_of(message: ChatMessage) -> str | list[Any]:
    if all(isinstance(block, Text) for block in message.blocks):
        return message.text
    return [block.text if isinstance(block, Text) else as_binary(block) for block in message.blocks]


def as_binary(value: Any) -> Any:
    """An image or a file as Pydantic AI has them. Anything else stays as it is."""
    if isinstance(value, Image | File):
        return BinaryContent.narrow_type(BinaryContent(value.data, media_type=value.media_type))
    return value


def as_block(value: Any) -> Any:
    """The reverse of `as_binary`."""
    if isinstance(value, BinaryContent):
        return (Image if value.is_image else File)(value.data, value.media_type)
    return value


# A request, as middleware and traces see it.


class View:
    """A request's messages as ours: one for each response, and one for each part of the others."""

    def __init__(self, messages: Sequence[ModelMessage]) -> None:
        self.system: list[SystemPromptPart] = []
        self.messages: list[ChatMessage] = []
        self._originals: list[Any] = []
        for message in messages:
            if isinstance(message, ModelResponse):
                self._add("assistant", map(_shown_block, message.parts), message)
                continue
            for part in message.parts:
                if isinstance(part, SystemPromptPart):
                    self.system.append(part)
                elif isinstance(part, ToolReturnPart):
                    self._add("tool", [_shown_result(part)], part)
                else:
                    self._add("user", _shown_input(part), part)

    def _add(self, role: Any, blocks: Any, original: Any) -> None:
        self.messages.append(ChatMessage(role, tuple(blocks), str(len(self.messages))))
        self._originals.append(original)

    def rewritten(self, messages: Sequence[ChatMessage]) -> list[ModelMessage]:
        """What middleware has made of them, without the system prompt. Those that it has left are intact."""
        shown: dict[str, Any] = {
            each.id: (each, original) for each, original in zip(self.messages, self._originals, strict=True)
        }
        rewritten: list[Any] = []
        for message in messages:
            before, original = shown.get(message.id, (None, None))
            if message != before:
                (changed,) = native([message])
            else:
                changed = original if isinstance(original, ModelResponse) else ModelRequest([original])
            if isinstance(changed, ModelRequest) and rewritten and isinstance(rewritten[-1], ModelRequest):
                changed = ModelRequest([*rewritten.pop().parts, *changed.parts])
            rewritten.append(changed)
        return rewritten


def _shown_block(part: Any) -> ContentBlock:
    if isinstance(part, TextPart):
        return Text(part.content)
    if isinstance(part, ToolCallPart):
        if isinstance(part.args, dict):
            return ToolUse(part.tool_name, part.args, part.tool_call_id)
        return replace(
            tool_use(part.tool_name, part.args, whole=True, origin=_NO_ORIGIN), id=part.tool_call_id
        )
    return Reasoning(part.content) if isinstance(part, ThinkingPart) else ProviderPart(_NO_ORIGIN)


def _shown_result(part: ToolReturnPart[Any, Any]) -> ToolResult:
    if isinstance(part.content, str):
        content: tuple[Any, ...] = (Text(part.content),)
    else:
        content = (Text(part.model_response_str(wrap_if_error=False)), *map(_shown_item, part.files))
    return ToolResult(part.tool_call_id, part.tool_name, content, is_error=part.outcome != "success")


def _shown_input(part: Any) -> Iterator[ContentBlock]:
    if isinstance(part, UserPromptPart):
        yield from map(_shown_item, [part.content] if isinstance(part.content, str) else part.content)
    elif isinstance(text := getattr(part, "content", None), str):
        yield Text(text)
    else:
        yield ProviderPart(_NO_ORIGIN)


def _shown_item(item: Any) -> Any:
    if isinstance(item, str | TextContent):
        return Text(item if isinstance(item, str) else item.content)
    return as_block(item) if isinstance(item, BinaryContent) else Text(getattr(item, "url", ""))
