"""A streamed reply in each of the three wire formats, with the fields that the real services send."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Event = dict[str, Any]
DELTAS = 100
ARGUMENTS = '{"a":1,"b":"x"}'


class Wire(NamedTuple):
    result_marker: bytes
    """A request has this once for each tool result."""
    opening: list[Event]
    delta: Callable[[str], Event]
    closing: Callable[[str, str | None], list[Event]]
    """From the whole text, and the id of the tool call if the reply makes one."""


def _block(index: int, **block: Any) -> Event:
    return {"type": "content_block_start", "index": index, "content_block": block}


def _block_delta(index: int, **delta: Any) -> Event:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _messages_closing(text: str, call_id: str | None) -> list[Event]:
    events: list[Event] = [{"type": "content_block_stop", "index": 0}]
    if call_id:
        events.append(_block(1, type="tool_use", id=call_id, name="t0", input={}))
        events.append(_block_delta(1, type="input_json_delta", partial_json=ARGUMENTS))
        events.append({"type": "content_block_stop", "index": 1})
    stop = {"stop_reason": "tool_use" if call_id else "end_turn"}
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": DELTAS}})
    return [*events, {"type": "message_stop"}]


_MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "claude-sonnet-5-5",
    "content": [],
    "usage": {"input_tokens": 100, "output_tokens": 1},
}
MESSAGES = Wire(
    b'"tool_result"',
    [{"type": "message_start", "message": _MESSAGE}, _block(0, type="text", text="")],
    lambda text: _block_delta(0, type="text_delta", text=text),
    _messages_closing,
)

_RESPONSE = {
    "id": "resp_1",
    "object": "response",
    "created_at": 1,
    "model": "gpt-5.5",
    "status": "in_progress",
    "output": [],
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
_ITEM = {"type": "message", "id": "msg_1", "role": "assistant", "status": "in_progress", "content": []}
_PART = {"type": "output_text", "text": "", "annotations": []}
_IN_TEXT = {"item_id": "msg_1", "output_index": 0, "content_index": 0}


def _response_event(kind: str, **fields: Any) -> Event:
    return {"type": f"response.{kind}", "sequence_number": 1, **fields}


def _responses_closing(text: str, call_id: str | None) -> list[Event]:
    part = _PART | {"text": text}
    items = [_ITEM | {"status": "completed", "content": [part]}]
    events = [
        _response_event("output_text.done", text=text, logprobs=[], **_IN_TEXT),
        _response_event("content_part.done", part=part, **_IN_TEXT),
        _response_event("output_item.done", output_index=0, item=items[0]),
    ]
    if call_id:
        call = {"type": "function_call", "id": "fc_1", "call_id": call_id, "name": "t0", "arguments": ""}
        items.append(call | {"arguments": ARGUMENTS, "status": "completed"})
        events += [
            _response_event("output_item.added", output_index=1, item=call),
            _response_event("function_call_arguments.delta", output_index=1, item_id="fc_1", delta=ARGUMENTS),
            _response_event("output_item.done", output_index=1, item=items[1]),
        ]
    usage = {
        "input_tokens": 100,
        "output_tokens": DELTAS,
        "total_tokens": 100 + DELTAS,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    whole = _RESPONSE | {"status": "completed", "output": items, "usage": usage}
    return [*events, _response_event("completed", response=whole)]


RESPONSES = Wire(
    b'"function_call_output"',
    [
        _response_event("created", response=_RESPONSE),
        _response_event("output_item.added", output_index=0, item=_ITEM),
        _response_event("content_part.added", part=_PART, **_IN_TEXT),
    ],
    lambda text: _response_event("output_text.delta", delta=text, logprobs=[], **_IN_TEXT),
    _responses_closing,
)


def _chat_chunk(finish_reason: str | None = None, **delta: Any) -> Event:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {
        "id": "c1",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "gpt-5.5",
        "choices": [choice],
    }


def _chat_closing(text: str, call_id: str | None) -> list[Event]:
    call = {"index": 0, "id": call_id, "type": "function", "function": {"name": "t0", "arguments": ARGUMENTS}}
    ending = [_chat_chunk(tool_calls=[call]), _chat_chunk("tool_calls")] if call_id else [_chat_chunk("stop")]
    usage = {"prompt_tokens": 100, "completion_tokens": DELTAS, "total_tokens": 100 + DELTAS}
    return [*ending, _chat_chunk() | {"choices": [], "usage": usage}]


CHAT = Wire(
    b'"tool_call_id"',
    [_chat_chunk(role="assistant", content="")],
    lambda text: _chat_chunk(content=text),
    _chat_closing,
)

WIRES = {"messages": MESSAGES, "responses": RESPONSES, "chat": CHAT}


def encoded(*events: Event) -> bytes:
    """The events as a provider sends them. Chat Completions gives them no names."""
    names = (f"event: {each['type']}\n" if "type" in each else "" for each in events)
    return "".join(
        f"{name}data: {json.dumps(each)}\n\n" for name, each in zip(names, events, strict=True)
    ).encode()
