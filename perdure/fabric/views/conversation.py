"""A thread as a person reads it: its title, who wrote each message, and what is still to come."""

from contextlib import aclosing, suppress

from perdure.fabric.commands import control, settle
from perdure.fabric.log import history
from perdure.fabric.log.first_event import start_of
from perdure.fabric.log.history import HistoryItem
from perdure.fabric.storage.store import Store
from perdure.kernel.core.content import File, Image
from perdure.kernel.core.errors import Conflict, RunNotFound
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord, Status

TITLE_LENGTH = 200
MAX_REQUESTS = 100
RECENT_RUNS = 20
"""How many of a thread's ended runs are searched for doubts that have outlived them."""


async def title_of(store: Store, thread: AgentId) -> str:
    """How the thread's first message begins.

    It is read from the log and stored nowhere, so it is encrypted and erased with the message. It is empty
    if that is damaged or has just been erased, which must not break a listing.
    """
    with suppress(Conflict, RunNotFound):
        # The first message is event 1 of turn 1, or event 2 if the thread is a fork.
        for item in reversed(await store.history.read(thread, (1, 3), 2)):
            data = await store.data(thread.tenant, item.run_id, item.entry)
            said = history.message(item.run_id, data.get("copy_of", item.entry.kind), data, store.codec)
            attached = [block for block in said.blocks if isinstance(block, File | Image)]
            words = said.text or ", ".join(block.name or "Attachment" for block in attached)
            return " ".join(words.lstrip()[:TITLE_LENGTH].split())
    return ""


async def unfinished(store: Store, thread: AgentId) -> list[RunRecord]:
    """The run that holds the thread, and then those that wait for it, in the order in which they will go."""
    runs = await control.unfinished(store, thread)
    return sorted(runs, key=lambda run: (not run.admitted, not run.turn, run.turn, run.wake_at or 0))


async def last_ended(store: Store, thread: AgentId) -> list[RunRecord]:
    """The last runs that held the thread, newest first. Those that were withdrawn before that did nothing."""
    statuses = {status for status in Status if status.ended}
    runs = await store.runs.find(
        thread.tenant, agent=thread.name, thread=thread.key, statuses=statuses, limit=10 * RECENT_RUNS
    )
    return [run for run in runs if run.admitted][:RECENT_RUNS]


async def end_of(store: Store, thread: AgentId) -> tuple[int, int] | None:
    """The turn and the event's number of the thread's last message."""
    newest = await store.history.read(thread, None, 1)
    return (newest[0].turn, newest[0].entry.seq) if newest else None


async def requests_of(store: Store, run: RunRecord) -> list[settle.Request]:
    return await settle.find(store, run.tenant, under=run.lineage, limit=MAX_REQUESTS)


async def input_of(store: Store, run: RunRecord) -> HistoryItem:
    """The message that a run will add to its thread when its turn comes."""
    start = dict(await start_of(store, run))
    return HistoryItem(history.message(run.id, Kind.RUN_STARTED, start, store.codec), Kind.RUN_STARTED, start)


async def message_of(store: Store, thread: AgentId, run: RunRecord, id: str) -> HistoryItem | None:
    """The message with this id, if that run has added it to the thread."""
    if run.address != thread or not run.admitted:
        return None
    async with aclosing(history.backwards(store, thread, run.turn + 1)) as items:
        async for item in items:
            if item.message.id == id:
                return item
            if not item.message.id.startswith(f"{run.id}/"):
                break
    return None
