"""The SDK's items, which are those of OpenAI's Responses API, to and from our blocks."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agents.models.fake_id import FAKE_RESPONSES_ID

from perdure.agents.content import Part
from perdure.agents.foreign.openai_agents import part
from perdure.infrastructure.providers.reply import tool_use
from perdure.infrastructure.providers.sanitize import data_url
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

ORIGIN = "openai-agents"

Item = dict[str, Any]


def to_block(item: Mapping[str, Any]) -> ContentBlock:
    """One item of a reply. What the block has no field for goes in its origin."""
    rest = dict(item)
    match item.get("type", "message"):
        case "message":
            content = rest.pop("content")
            pieces = [{"text": content}] if isinstance(content, str) else content
            text = "".join(each.get("text") or each.get("refusal") or "" for each in pieces)
            is_refusal = any(each.get("type") == "refusal" for each in pieces)
            return Text(text, Origin(ORIGIN, {"item": rest, "is_refusal": is_refusal}))
        case "function_call":
            name = rest.pop("name")
            arguments = rest.pop("arguments")
            call_id = rest.pop("call_id")
            is_whole = item.get("status") != "incomplete"
            call = tool_use(name, arguments, whole=is_whole, origin=Origin(ORIGIN, {"item": rest}))
            return replace(call, id=call_id)
        case "reasoning":
            summary = "\n".join(each["text"] for each in item.get("summary") or ())
            return Reasoning(summary, Origin(ORIGIN, {"item": rest}))
    return ProviderPart(Origin(ORIGIN, {"item": rest}))


def reply_items(blocks: Iterable[ContentBlock]) -> list[Item]:
    items: list[Item] = []
    for block in blocks:
        origin = getattr(block, "origin", None)
        kept = origin.data if origin and origin.provider == ORIGIN else {}
        rest = kept.get("item", {})
        if isinstance(block, Text):
            content: Item = {"type": "output_text", "text": block.text, "annotations": []}
            if kept.get("is_refusal"):
                content = {"type": "refusal", "refusal": block.text}
            message = {"type": "message", "id": FAKE_RESPONSES_ID, "role": "assistant", "status": "completed"}
            items.append({**message, **rest, "content": [content]})
        elif isinstance(block, ToolUse):
            arguments = block.raw if block.arguments is None else json.dumps(block.arguments)
            call = {"type": "function_call", "name": block.name, "call_id": block.id, "arguments": arguments}
            items.append({**rest, **call})
        elif rest:
            items.append(dict(rest))
    return items


def to_items(messages: Iterable[ChatMessage]) -> list[Any]:
    items: list[Item] = []
    for message in messages:
        if message.role == "assistant":
            items += reply_items(message.blocks)
        elif isinstance(result := message.blocks[0], ToolResult):
            output = to_content(result.shown)
            items.append({"type": "function_call_output", "call_id": result.call_id, "output": output})
        else:
            parts = [each for each in message.blocks if isinstance(each, Part)]
            items.append({"role": "user", "content": to_content(parts)})
    return items


def to_content(parts: Sequence[Part]) -> str | list[Item]:
    texts = [each.text for each in parts if isinstance(each, Text)]
    if len(texts) == len(parts):
        return Text._on_own_lines(texts)
    return [_piece(each) for each in parts]


def _piece(block: Part) -> Item:
    if isinstance(block, Text):
        return {"type": "input_text", "text": block.text}
    url = data_url(block)
    if isinstance(block, Image):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": block.name or "file"}


def to_messages(items: str | Iterable[Any]) -> list[ChatMessage]:
    messages: list[ChatMessage] = []
    names: dict[str, str] = {}
    listed: Any = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for item in listed:
        if item.get("type") == "function_call_output":
            result = ToolResult(item["call_id"], names.get(item["call_id"], ""), _parts(item["output"]))
            messages.append(ChatMessage("tool", (result,)))
        elif item.get("role", "assistant") != "assistant":
            messages.append(ChatMessage("user", _parts(item["content"])))
        else:
            block = to_block(item)
            if isinstance(block, ToolUse):
                names[block.id] = block.name
            earlier = messages.pop().blocks if messages and messages[-1].role == "assistant" else ()
            messages.append(ChatMessage("assistant", (*earlier, block)))
    return messages


def _parts(content: str | Iterable[Mapping[str, Any]]) -> tuple[Text | Image | File, ...]:
    return (Text(content),) if isinstance(content, str) else tuple(map(part, content))
