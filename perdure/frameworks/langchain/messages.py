"""LangChain's messages, to and from ours."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from perdure.agents.content import Part
from perdure.agents.foreign.langchain import part
from perdure.frameworks.foreign_calls import as_data
from perdure.infrastructure.providers.reply import tool_use
from perdure.infrastructure.providers.sanitize import encoded
from perdure.kernel.core.content import (
    ChatMessage,
    ContentBlock,
    Image,
    Origin,
    ProviderPart,
    Text,
    ToolResult,
    ToolUse,
)

ORIGIN = "langchain"

_REPEATED = ("tool_calls", "parsed")
"""In `additional_kwargs`, some providers say again what the message's blocks say."""


def to_blocks(message: AIMessage) -> list[ContentBlock]:
    """A reply's blocks. What they have no field for goes in their origins, or in a last block."""
    blocks: list[ContentBlock] = []
    for piece in [message.content] if isinstance(message.content, str) else as_data(message.content):
        if isinstance(piece, str):
            blocks += [Text(piece)] if piece else []
        elif piece.get("type") == "text":
            text = piece.pop("text", "")
            blocks.append(Text(text, Origin(ORIGIN, {"piece": piece})))
        else:
            blocks.append(ProviderPart(Origin(ORIGIN, {"piece": piece})))
    # LangChain mends the JSON of a streamed call that was cut off, so the text itself is read.
    calls: Any = getattr(message, "tool_call_chunks", None) or [
        *message.tool_calls,
        *message.invalid_tool_calls,
    ]
    for call in calls:
        use = tool_use(call["name"], call["args"], whole=True, origin=Origin(ORIGIN))
        blocks.append(replace(use, id=call["id"] or ""))
    fields = {
        "additional_kwargs": {k: v for k, v in message.additional_kwargs.items() if k not in _REPEATED},
        "response_metadata": message.response_metadata,
        "usage_metadata": message.usage_metadata,
        "id": message.id,
    }
    return [*blocks, ProviderPart(Origin(ORIGIN, {"message": as_data(fields)}))]


def kept(blocks: Iterable[ContentBlock], key: str) -> Mapping[str, Any]:
    """What the blocks' origins hold under this key."""
    for block in blocks:
        origin = getattr(block, "origin", None)
        if origin and origin.provider == ORIGIN and key in origin.data:
            found: Mapping[str, Any] = origin.data[key]
            return found
    return {}


def to_reply(blocks: Sequence[ContentBlock]) -> AIMessage:
    pieces: list[Any] = []
    calls: list[Any] = []
    invalid: list[Any] = []
    for block in blocks:
        piece = kept([block], "piece")
        if isinstance(block, Text):
            pieces.append({**piece, "text": block.text} if piece else block.text)
        elif isinstance(block, ToolUse) and block.arguments is None:
            invalid.append(
                {"name": block.name, "args": block.raw, "id": block.id, "error": "Not a JSON object."}
            )
        elif isinstance(block, ToolUse):
            calls.append({"name": block.name, "args": as_data(block.arguments), "id": block.id})
        elif piece:
            pieces.append(dict(piece))
    content = "".join(pieces) if all(isinstance(each, str) for each in pieces) else pieces
    return AIMessage(
        content, tool_calls=calls, invalid_tool_calls=invalid, **as_data(kept(blocks, "message"))
    )


def to_content(parts: Sequence[Part]) -> Any:
    texts = [each.text for each in parts if isinstance(each, Text)]
    if len(texts) == len(parts):
        return Text._on_own_lines(texts)
    return [_piece(each) for each in parts]


def _piece(block: Part) -> dict[str, Any]:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    kind = (
        {"type": "image"} if isinstance(block, Image) else {"type": "file", "filename": block.name or "file"}
    )
    return {**kind, "base64": encoded(block), "mime_type": block.media_type}


def to_parts(content: Any) -> tuple[Part, ...]:
    return tuple(map(part, [content] if isinstance(content, str) else content))


def to_theirs(message: ChatMessage) -> BaseMessage:
    if message.role == "assistant":
        return to_reply(message.blocks)
    if isinstance(result := message.blocks[0], ToolResult):
        status = "error" if result.is_error else "success"
        return ToolMessage(
            to_content(result.shown), tool_call_id=result.call_id, name=result.name, status=status
        )
    parts = [each for each in message.blocks if isinstance(each, Part)]
    return HumanMessage(to_content(parts), id=message.id or None)


def to_ours(message: BaseMessage) -> ChatMessage:
    if isinstance(message, AIMessage):
        return ChatMessage("assistant", tuple(to_blocks(message)))
    if isinstance(message, ToolMessage):
        is_error = message.status == "error"
        result = ToolResult(message.tool_call_id, message.name or "", to_parts(message.content), is_error)
        return ChatMessage("tool", (result,))
    return ChatMessage("user", to_parts(message.content))
