"""A thread's messages, as a view of its runs' events."""

import math
from collections.abc import AsyncIterator

from perdure.agents.content import input_parts, result_parts
from perdure.fabric.store import PATIENCE, Data, Store
from perdure.kernel.core.content import ChatMessage, Text, ToolResult
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.storage.codec import Codec

PAGE = 200


def is_spoken(kind: str, data: Data) -> bool:
    if kind in (Kind.TOOL_COMPLETED, Kind.TOOL_FAILED):
        return "call_id" in data
    if kind == Kind.MODEL_INTERRUPTED:
        return bool(data["text"])
    return kind in (Kind.RUN_STARTED, Kind.MODEL_COMPLETED, Kind.OUTPUT_REJECTED)


def message(run_id: str, kind: str, data: Data, codec: Codec) -> ChatMessage:
    """The message that a spoken event stands for."""
    id = f"{run_id}/{data.get('key', 'input')}"
    match kind:
        case Kind.MODEL_COMPLETED:
            return ChatMessage("assistant", tuple(data["blocks"]), id)
        case Kind.TOOL_COMPLETED:
            content = result_parts(data["result"], codec)
            result = ToolResult(data["call_id"], data["tool"], content, note=data.get("note", ""))
            return ChatMessage("tool", (result,), id)
        case Kind.TOOL_FAILED:
            error = Text(f"{data['type']}: {data['message']}")
            return ChatMessage(
                "tool", (ToolResult(data["call_id"], data["tool"], (error,), True, data.get("note", "")),), id
            )
        case Kind.MODEL_INTERRUPTED:
            return ChatMessage("assistant", (Text(data["text"]),), id, interrupted=True)
        case Kind.OUTPUT_REJECTED:
            return ChatMessage("user", (Text(data["message"]),), id)
    return ChatMessage("user", input_parts(data["input"], codec), id)


async def backwards(
    store: Store, thread: AgentId, before_turn: int | None, patience: float = PATIENCE
) -> AsyncIterator[ChatMessage]:
    """The messages of the runs before that turn, newest first."""
    position = None if before_turn is None else (before_turn, 0)
    results: dict[str, ChatMessage] = {}
    while True:
        page = await store.ask(lambda: store.backend.history.read(thread, position, PAGE), patience)  # noqa: B023
        for item in page:
            data = await store.data(thread.tenant, item.run_id, item.entry, patience)
            spoken = message(item.run_id, item.entry.kind, data, store.codec)
            if spoken.role == "tool":
                # Results are logged as they come, and shown in the order of the calls.
                results.setdefault(data["call_id"], spoken)
                continue
            for call in reversed(spoken.calls):
                if result := results.pop(call.id, None):
                    yield result
            yield spoken
        if len(page) < PAGE:
            return
        position = page[-1].turn, page[-1].entry.seq


async def earlier(store: Store, thread: AgentId, turn: int) -> list[ChatMessage]:
    """What was said before this turn, oldest first."""
    if turn == 1:
        return []
    return [each async for each in backwards(store, thread, turn, math.inf)][::-1]


async def page(store: Store, thread: AgentId, limit: int | None, before: str | None) -> list[ChatMessage]:
    """The last `limit` messages that come before the message `before`, oldest first."""
    turn = None
    if before is not None:
        run = await store.ask(lambda: store.backend.runs.get(thread.tenant, before.rpartition("/")[0]))
        turn = run.turn + 1 if run else 0
    messages: list[ChatMessage] = []
    reached = before is None
    async for each in backwards(store, thread, turn):
        if reached:
            messages.append(each)
            if len(messages) == limit:
                break
        reached = reached or each.id == before
    if not reached:
        raise InvalidInput(f"Thread {thread.key} has no message {before}. Give the id of one from history().")
    return messages[::-1]
