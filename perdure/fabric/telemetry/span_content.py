"""Messages and values as the GenAI conventions put them in a span."""

import json
from collections.abc import Sequence
from typing import Any

from perdure.kernel.core.content import ContentBlock, Text, ToolResult, ToolUse
from perdure.kernel.llm.client import LLMRequest, LLMResponse, StopReason
from perdure.kernel.storage.codec import Codec

MAX_TEXT = 8000
MAX_MESSAGES = 50
"""The last messages of a request that a span holds, each text cut to `MAX_TEXT` characters. Collectors drop
exports that are too large.
"""


def value(codec: Codec, given: Any) -> str:
    try:
        return _cut(json.dumps(codec.plain(given), ensure_ascii=False))
    except Exception:  # a tool may return anything, and its outcome must still be recorded
        return f"({type(given).__name__})"


def finish_reason(response: LLMResponse) -> str:
    """Why the reply ended, in the conventions' words. They have none for a pause, which keeps its own."""
    if response.stop == StopReason.END:
        return "tool_call" if any(isinstance(block, ToolUse) for block in response.blocks) else "stop"
    return "content_filter" if response.stop == StopReason.REFUSAL else str(response.stop)


def exchange(codec: Codec, request: LLMRequest, response: LLMResponse) -> dict[str, str]:
    """The attributes that hold a model's request and its reply."""
    asked = [
        {"role": each.role, "parts": _parts(codec, each.blocks)} for each in request.messages[-MAX_MESSAGES:]
    ]
    reply = {
        "role": "assistant",
        "parts": _parts(codec, response.blocks),
        "finish_reason": finish_reason(response),
    }
    return {
        "gen_ai.system_instructions": json.dumps(_parts(codec, [Text(request.system)])),
        "gen_ai.input.messages": json.dumps(asked),
        "gen_ai.output.messages": json.dumps([reply]),
    }


def _parts(codec: Codec, blocks: Sequence[ContentBlock]) -> list[dict[str, Any]]:
    return [_part(codec, block) for block in blocks]


def _part(codec: Codec, block: ContentBlock) -> dict[str, Any]:
    match block:
        case Text():
            return {"type": "text", "content": _cut(block.text)}
        case ToolUse():
            arguments = value(codec, block.arguments)
            return {"type": "tool_call", "id": block.id, "name": block.name, "arguments": arguments}
        case ToolResult():
            return {
                "type": "tool_call_response",
                "id": block.call_id,
                "response": _parts(codec, block.content),
            }
    return {"type": type(block).__name__.lower()}


def _cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "... (cut)"
