"""The blocks of the tools that Anthropic runs. A call's result may come in a later reply."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import takewhile
from typing import Any

from perdure.infrastructure.providers.transcript import Transcript, from_origin
from perdure.kernel.core.content import ChatMessage, ContentBlock, ProviderPart

CALLS = ("server_tool_use", "mcp_tool_use")


def uses(blocks: Iterable[dict[str, Any]]) -> list[str]:
    """The start of the tool's `type`, for each hosted call in these blocks.

    Code execution has several names.
    """
    names = (
        "mcp" if each["type"] == "mcp_tool_use" else each["name"] for each in blocks if each["type"] in CALLS
    )
    return ["code_execution" if name.endswith("code_execution") else name for name in names]


def container(transcript: Transcript) -> str | None:
    """The id of this turn's sandbox, if any. That of an earlier turn may have expired."""
    turn = _turn(transcript.messages) if transcript.parts else ()
    parts = (block for message in turn for block in message.blocks if isinstance(block, ProviderPart))
    return next(filter(None, (from_origin(part, "container") for part in parts)), None)


def unpaired(transcript: Transcript) -> Set[str]:
    """The ids of the hosted calls that will never get a result, and of the results without a call."""
    parts = [_fields(block) for block in transcript.parts]
    latest = next((each.blocks for each in _turn(transcript.messages) if each.role == "assistant"), ())
    running = {_fields(block).get("id") for block in latest}
    # Code in the sandbox can call the agent's tools, and runs on over several replies.
    running |= {((from_origin(block) or {}).get("caller") or {}).get("tool_id") for block in latest}
    answered = {part.get("tool_use_id") for part in parts}
    lost = {part["id"] for part in parts if part.get("type") in CALLS} - answered - running
    return lost | {id for id in answered - {part.get("id") for part in parts} if id is not None}


def without(ids: Set[str], messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
    """The messages without these hosted calls and results."""
    if not ids:
        return messages
    kept = []
    for message in messages:
        blocks = tuple(
            block
            for block in message.blocks
            if _fields(block).get("tool_use_id", _fields(block).get("id")) not in ids
        )
        if blocks:
            kept.append(replace(message, blocks=blocks))
    return kept


def _turn(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """What came after the user last spoke, newest first."""
    return takewhile(lambda message: message.role != "user", reversed(messages))


def _fields(block: ContentBlock) -> dict[str, Any]:
    return from_origin(block) if isinstance(block, ProviderPart) else {}
