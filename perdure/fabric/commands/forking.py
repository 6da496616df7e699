"""A new thread that begins with a copy of another's messages."""

from typing import cast

from perdure.fabric.commands import ownership, whole_log
from perdure.fabric.commands.attribution import callers_in
from perdure.fabric.commands.control import ALL
from perdure.fabric.log import history
from perdure.fabric.log.events import (
    MESSAGE_COPIED,
    RUN_COMPLETED,
    RUN_STARTED,
    DecodedEvent,
    MessageCopied,
    RunStarted,
)
from perdure.fabric.log.first_event import start_of
from perdure.fabric.log.history import HistoryItem
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import Conflict, InvalidInput
from perdure.kernel.core.identity import OWNER, AgentId
from perdure.kernel.runtime.commit import NewRun
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import Status

_COPIED_FIELDS = (
    *("input", "blocks", "text", "message", "speaker", "caller"),
    *("call_id", "tool", "result", "type", "note"),
    *("unconfirmed", "settles"),
)
"""The fields of which messages are made, who wrote them, and the calls that must not be repeated.

Usage and keys stay behind, as the copy has no effects.
"""


async def fork(store: Store, source: AgentId, at: str, to: str) -> None:
    """Begin the thread `to` with the messages of `source` up to the one with the id `at`.

    The copies are the log of one completed run, which is written whole or not at all. That run's id is made
    from `to` alone, so of two forks to one thread only one is stored.
    """
    items = _up_to(at, [each async for each in history.backwards(store, source, None)][::-1], source)
    tenant = source.tenant
    origin = {"thread": source.key, "at": at}
    stem = f"fork_{store.codec.digest([source.name, to])[:20]}"
    whose = await ownership.for_copy(store, source)
    start = cast(RunStarted, {"input": None, **whose, "metadata": {}, "budget": {}, "fork": origin})
    copied = Attribution(OWNER.id, tuple(sorted(await callers_in(store, source, items))))
    erased = 0  # the id of a fork that has been deleted stays used
    while not (runs := await store.runs.find(tenant, agent=source.name, thread=to, limit=ALL)):
        if await _write(store, AgentId(tenant, source.name, to), f"{stem}_{erased}", start, items, copied):
            return
        erased += 1
    made = next((run for run in runs if run.id.startswith(stem)), None)
    if not made or (await start_of(store, made)).get("fork") != origin:
        raise Conflict(f"Thread {to} of {source.name} has been used. Fork to a new one.")


async def _write(
    store: Store,
    thread: AgentId,
    run_id: str,
    start: RunStarted,
    items: list[HistoryItem],
    attribution: Attribution,
) -> bool:
    """Store the fork's run. Returns False if its id or its thread has been used."""
    events = [
        RUN_STARTED(start),
        *(MESSAGE_COPIED(_copy(number, each)) for number, each in enumerate(items, 1)),
        RUN_COMPLETED({"output": None}),
    ]
    tenant = thread.tenant
    now = store.clock.now()
    log = [DecodedEvent(kind, now, data) for kind, data in events]
    entries = await whole_log.chained(store, tenant, run_id, log, lambda kind, _: kind == MESSAGE_COPIED.kind)
    new = NewRun((run_id,), thread.name, thread.key, entries[0], alone=True, attribution=attribution)
    done = transition(Move.COMPLETE, Status.QUEUED)
    if (await store.send(tenant, run_id, start=(new,), events=tuple(entries[1:]), next=done)).ok:
        return True
    await whole_log.discard_unused(store, tenant, run_id, entries)
    return False


def _up_to(at: str, items: list[HistoryItem], source: AgentId) -> list[HistoryItem]:
    """The messages up to the one with the id `at`, and its results: a call is never parted from those."""
    ids = [each.message.id for each in items]
    if at not in ids:
        raise InvalidInput(f"Thread {source.key} has no message {at}. Give the id of one from history().")
    end = ids.index(at) + 1
    while end < len(items) and items[end].message.role == "tool":
        end += 1
    calls = sum(len(each.message.calls) for each in items[:end])
    results = sum(each.message.role == "tool" for each in items[:end])
    if calls != results:
        raise InvalidInput(f"Message {at} has calls without results yet. Wait for them, or fork earlier.")
    return items[:end]


def _copy(number: int, item: HistoryItem) -> MessageCopied:
    fields = cast(MessageCopied, {name: item.data[name] for name in _COPIED_FIELDS if name in item.data})
    if item.message.at:
        fields["said_at"] = item.message.at.timestamp()
    return {"copy_of": item.kind, "label": f"copy:{number}", **fields}
