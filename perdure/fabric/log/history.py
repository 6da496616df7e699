"""A thread's messages, as a view of its runs' events.

No transcript is stored beside the log, so the two cannot disagree. An event that stands for a message is
marked `spoken` when it is written, and the backend reads a thread's spoken events newest first. A model's
request needs them only back to the last summary, so its cost does not grow with the thread's age.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from perdure.agents.content import input_parts, result_parts
from perdure.fabric.log import events
from perdure.fabric.log.branches import ReplacedRuns
from perdure.fabric.log.events import CALL_ENDINGS
from perdure.fabric.log.unconfirmed import UnconfirmedCall, UnconfirmedCalls
from perdure.fabric.storage.store import Data, Store
from perdure.fabric.storage.subjects import REWOUND
from perdure.kernel.core.content import ChatMessage, Text, ToolResult
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import AgentId
from perdure.kernel.llm.client import LeftOut
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import BENEATH
from perdure.kernel.storage.codec import Codec

PAGE = 100
"""The events of one read. Reading often stops early, at a summary or a limit, so a page is small."""

_ALWAYS_SPOKEN = frozenset(
    {Kind.RUN_STARTED, Kind.RUN_STEERED, Kind.MODEL_COMPLETED, Kind.OUTPUT_REJECTED, Kind.BUDGET_WARNED}
)


REPLACED = "replaced"
"""In place of a kind: a result in a run that a rewind has replaced. Only its unconfirmed calls count."""
_NO_MESSAGE = ChatMessage("tool", ())


class HistoryItem(NamedTuple):
    """A message, with the event that it stands for."""

    message: ChatMessage
    kind: str
    data: Data


def is_spoken(kind: str, data: Data) -> bool:
    """Whether the event is part of the thread's history."""
    if kind in _ALWAYS_SPOKEN:
        return True
    if kind in CALL_ENDINGS:
        return "call_id" in data
    if kind == Kind.MODEL_INTERRUPTED:
        return bool(data["text"])
    if kind == Kind.CONTEXT_INJECTED:
        return bool(data["message"]) or "memory" in data
    return kind == Kind.CONTEXT_SUMMARIZED


def message(run_id: str, kind: str, data: Any, codec: Codec) -> ChatMessage:
    """The message that a spoken event stands for.

    Each case gives `data` its type by an annotation, which unlike a `cast` costs a step nothing.
    """
    id = f"{run_id}/{data.get('label') or data.get('key', 'input')}"
    match kind:
        case Kind.MODEL_COMPLETED:
            reply: events.ModelCompleted = data
            return ChatMessage("assistant", tuple(reply["blocks"]), id)
        case Kind.TOOL_COMPLETED | Kind.CHILD_COMPLETED:
            done: events.ToolCompleted | events.ChildCompleted = data
            content = result_parts(done["result"], codec)
            result = ToolResult(done["call_id"], done["tool"], content, note=done.get("note", ""))
            return ChatMessage("tool", (result,), id)
        case Kind.TOOL_FAILED | Kind.CHILD_FAILED:
            failed: events.ToolFailed | events.ChildFailed = data
            error = Text(f"{failed['type']}: {failed['message']}")
            result = ToolResult(failed["call_id"], failed["tool"], (error,), True, failed.get("note", ""))
            return ChatMessage("tool", (result,), id)
        case Kind.MODEL_INTERRUPTED:
            interrupted: events.ModelInterrupted = data
            return ChatMessage("assistant", (Text(interrupted["text"]),), id, interrupted=True)
        case Kind.CONTEXT_SUMMARIZED:  # later runs show it too, under the same id
            summary: events.ContextSummarized = data
            return ChatMessage("user", (Text(summary["message"]),), f"{summary['through']}+summary")
        case Kind.OUTPUT_REJECTED | Kind.BUDGET_WARNED | Kind.CONTEXT_INJECTED:
            note: events.Explained | events.BudgetWarned | events.ContextInjected = data
            return ChatMessage("user", (Text(note["message"]),), id)
    asked: events.RunStarted | events.RunSteered = data
    return ChatMessage("user", input_parts(asked["input"], codec), id)


async def backwards(
    store: Store,
    thread: AgentId,
    before_turn: int | None,
    *,
    whole: bool = False,
    before_seq: int = 0,
    replaces: events.Replaced | None = None,
) -> AsyncGenerator[HistoryItem, None]:
    """The messages of the runs before that turn, newest first, with their times.

    If `whole` they are for a prompt, which has context and summaries too, and no times.
    With `before_seq`, that turn's own messages before this event come first.
    """
    position = None if before_turn is None else (before_turn, before_seq)
    results: dict[str, HistoryItem] = {}
    context: list[HistoryItem] = []
    later_reply = None
    replaced = ReplacedRuns(store, thread.tenant)
    if replaces:  # those of the rewind that has that turn
        replaced.add(replaces)
    while True:
        page = await store.history.read(thread, position, PAGE)
        for item in page:
            if not whole and item.entry.kind in (Kind.CONTEXT_INJECTED, Kind.CONTEXT_SUMMARIZED):
                continue
            data = await store.data(thread.tenant, item.run_id, item.entry)
            if item.turn >= replaced.from_turn and await replaced.hides(item):
                if whole and item.entry.kind in CALL_ENDINGS:
                    yield HistoryItem(_NO_MESSAGE, REPLACED, data)
                continue
            if "replaces" in data and item.entry.kind == Kind.RUN_STARTED:
                replaced.add(data["replaces"])
            kind = data["copy_of"] if item.entry.kind == Kind.MESSAGE_COPIED else item.entry.kind
            said = message(item.run_id, kind, data, store.codec)
            if not whole:
                said = replace(said, at=datetime.fromtimestamp(data.get("said_at", item.entry.at), UTC))
            current = HistoryItem(said, kind, data)
            if current.message.role == "tool":
                # Results are logged as they come, and shown in the order of the calls.
                results.setdefault(data["call_id"], current)
                continue
            if kind == Kind.CONTEXT_INJECTED:  # it is logged after the run's input, and shown before it
                context.append(current)
                continue
            if current.message.role == "assistant":
                if current.message.id == later_reply:
                    continue  # it was interrupted, and the call was made again after a resume
                later_reply = current.message.id
            for call in reversed(current.message.calls):
                if result := results.pop(call.id, None):
                    yield result
            yield current
            if context and kind == Kind.RUN_STARTED:
                yield context.pop()
        if len(page) < PAGE:
            return
        position = page[-1].turn, page[-1].entry.seq


@dataclass
class Earlier:
    """A thread before one of its turns, from its last summary on."""

    messages: list[ChatMessage] = field(default_factory=list)
    summary: Data | None = None
    speaker: str | None = None
    """The agent to which it was last handed."""
    memory: Data = field(default_factory=dict)
    context: Data | None = None
    """The size and make-up of its last request to a model."""
    left_out: list[LeftOut] = field(default_factory=list)
    unconfirmed: list[UnconfirmedCall] = field(default_factory=list)
    sent: list[events.Sent] = field(default_factory=list)
    """The requests that have been answered since the summary was made."""


async def earlier(
    store: Store, thread: AgentId, turn: int, seq: int = 0, *, replaces: events.Replaced | None = None
) -> Earlier:
    """What the run with this turn needs to know of the runs before it, or of all before its event `seq`."""
    found = Earlier()
    speaker_known = False
    if turn == 1 and not seq:
        return found
    results: list[Data] = []
    """Those since the last summary, which carries what is left of the ones before."""
    async with aclosing(
        backwards(store, thread, turn, whole=True, before_seq=seq, replaces=replaces)
    ) as items:
        async for each, kind, data in items:
            if kind == REPLACED:
                if not found.summary:
                    results.append(data)
                continue
            if kind == Kind.RUN_STARTED and "replaces" in data and not found.summary:
                results.append({"unconfirmed": data["replaces"].get("calls", ())})
            if not speaker_known and ("speaker" in data or kind == Kind.MODEL_COMPLETED):
                found.speaker = data.get("speaker")
                speaker_known = True
            found.memory = found.memory or data.get("memory", {})
            if kind == Kind.MODEL_COMPLETED and found.context is None:
                found.context = data.get("context", {})
            if found.summary and each.id == found.summary["through"]:
                break
            found.left_out += data.get("left_out", ())
            if kind in CALL_ENDINGS and not found.summary:
                results.append(data)
            if kind == Kind.MODEL_COMPLETED and not found.summary and "thread" in data.get("sent", ()):
                found.sent.append(data["sent"])
            if kind == Kind.CONTEXT_SUMMARIZED:
                found.summary = found.summary or data
            elif kind != Kind.CONTEXT_INJECTED or data["message"]:
                found.messages.append(each)
    found.messages.reverse()
    found.sent.reverse()
    calls = UnconfirmedCalls()
    for data in [found.summary or {}, *reversed(results)]:
        calls.fold(data)
    if replaces:
        calls.fold({"unconfirmed": replaces.get("calls", ())})
    found.unconfirmed = calls.carried()
    return found


async def page(store: Store, thread: AgentId, limit: int | None, before: str | None) -> list[ChatMessage]:
    """The last `limit` messages that come before the message `before`, oldest first."""
    return [item.message for item in await history_items(store, thread, limit, before)]


async def history_items(
    store: Store, thread: AgentId, limit: int | None, before: str | None
) -> list[HistoryItem]:
    """As `page`, with the event that each message stands for."""
    turn = None
    # What a rewind replaces shows only to a reader who begins at the newest message.
    if before is not None and not (BENEATH in thread.key or await store.inbox.recipient(thread, REWOUND)):
        run = await store.runs.get(thread.tenant, before.rpartition("/")[0])
        turn = run.turn + 1 if run else 0
    messages: list[HistoryItem] = []
    reached = before is None
    async for each in backwards(store, thread, turn):
        if reached:
            messages.append(each)
            if len(messages) == limit:
                break
        reached = reached or each.message.id == before
    if not reached:
        raise InvalidInput(f"Thread {thread.key} has no message {before}. Give the id of one from history().")
    return messages[::-1]
