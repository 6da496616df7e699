"""A new thread that begins with a copy of another's messages."""

from perdure.fabric.commands import ownership
from perdure.fabric.commands.attribution import callers_in
from perdure.fabric.commands.control import ALL
from perdure.fabric.log import history
from perdure.fabric.log.history import HistoryItem
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import Data, Store
from perdure.kernel.core.errors import Conflict, InvalidInput
from perdure.kernel.core.identity import OWNER, AgentId
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.commit import NewRun
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import Status
from perdure.kernel.storage.history import Entry

_SPOKEN = (
    *("input", "blocks", "text", "message", "speaker", "caller"),
    *("call_id", "tool", "result", "type", "note"),
    *("unconfirmed", "settles"),
)
"""The fields of which messages are made, who wrote them, and the calls that must not be repeated.

Usage and keys stay behind, as the copy has no effects.
"""


async def fork(store: Store, source: AgentId, at: str, to: str) -> None:
    """The copies are the log of one completed run, which is written whole or not at all.

    Its id is made from `to` alone, so of two forks to one thread only one is stored.
    """
    said = _up_to(at, [each async for each in history.backwards(store, source, None)][::-1], source)
    tenant, origin = source.tenant, {"thread": source.key, "at": at}
    stem, find = f"fork_{store.codec.digest([source.name, to])[:20]}", store.backend.runs.find
    whose = await ownership.for_copy(store, source)
    start = {"input": None, **whose, "metadata": {}, "budget": {}, "fork": origin}
    copied = Attribution(OWNER.id, tuple(sorted(await callers_in(store, source, said))))
    erased = 0  # the id of a fork that has been deleted stays used
    while not (runs := await store.retrying(lambda: find(tenant, agent=source.name, thread=to, limit=ALL))):
        if await _write(store, AgentId(tenant, source.name, to), f"{stem}_{erased}", start, said, copied):
            return
        erased += 1
    made = next((run for run in runs if run.id.startswith(stem)), None)
    if not made or (await store.start_of(made)).get("fork") != origin:
        raise Conflict(f"Thread {to} of {source.name} has been used. Fork to a new one.")


async def _write(
    store: Store, thread: AgentId, run_id: str, start: Data, said: list[HistoryItem], attribution: Attribution
) -> bool:
    events: list[tuple[Kind, Data]] = [
        (Kind.RUN_STARTED, start),
        *((Kind.MESSAGE_COPIED, _copy(number, each)) for number, each in enumerate(said, 1)),
        (Kind.RUN_COMPLETED, {"output": None}),
    ]
    tenant, now, entries = thread.tenant, store.clock.now(), list[Entry]()
    entry_after = store.chain.hasher(tenant, run_id).entry_after
    for seq, (kind, data) in enumerate(events, 1):
        stowed = await store.offload_large(tenant, run_id, store.codec.encode(data))
        before = entries[-1].link if entries else b""
        entries.append(entry_after(before, seq, kind, now, stowed, kind is Kind.MESSAGE_COPIED))
    new = NewRun((run_id,), thread.name, thread.key, entries[0], alone=True, attribution=attribution)
    done = transition(Move.COMPLETE, Status.QUEUED)
    if (await store.send(tenant, run_id, start=(new,), events=tuple(entries[1:]), next=done)).ok:
        return True
    # After a lost reply the stored run is this very one, and needs its blobs.
    stored = await store.events.read(tenant, run_id, 0, len(entries))
    for unused in {each.data for each in entries} - {each.data for each in stored}:
        await store.discard(tenant, run_id, unused)
    return False


def _up_to(at: str, said: list[HistoryItem], source: AgentId) -> list[HistoryItem]:
    """A call is never parted from its results."""
    ids = [each.message.id for each in said]
    if at not in ids:
        raise InvalidInput(f"Thread {source.key} has no message {at}. Give the id of one from history().")
    end = ids.index(at) + 1
    while end < len(said) and said[end].message.role == "tool":
        end += 1
    if sum(len(each.message.calls) - (each.message.role == "tool") for each in said[:end]):
        raise InvalidInput(f"Message {at} has calls without results yet. Wait for them, or fork earlier.")
    return said[:end]


def _copy(number: int, said: HistoryItem) -> Data:
    return {
        "copy_of": said.kind,
        "label": f"copy:{number}",
        **{name: said.data[name] for name in _SPOKEN if name in said.data},
    }
