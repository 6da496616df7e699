"""Erasing idle threads.

A thread's runs go in one transaction, so a message or a crash finds all of them or none. What lies outside
that transaction is cleared after it: schedules, followed topics, artifacts, cached pages and the database's
write-ahead log. `delete` leaves a slip first, so that a worker finishes this if the process dies.
"""

from perdure.fabric.commands import attribution, schedules
from perdure.fabric.services import Services
from perdure.fabric.storage.register import GRACE, RecordSet
from perdure.fabric.storage.store import Store, new_id
from perdure.kernel.core.errors import ThreadBusy
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.register import Slip

SHELF = "deletion"
PAGE = 1000
"""The idle threads that `prune` lists at a time, which bounds its memory."""

NO_LIMIT = 2**31 - 1
"""As the most runs that one transaction may erase: the largest integer that every backend takes."""


async def erase(services: Services, thread: AgentId, before: float | None = None) -> int | None:
    """Erase the thread if it is idle. Returns the number of runs erased, or None if it is not idle."""
    store = services.store
    erased = await store.retrying(lambda: store.backend.erase(thread, before, NO_LIMIT))
    if erased and services.artifacts:
        await services.artifacts.erase(thread.tenant, erased)
    return None if erased is None else len(erased)


async def delete(services: Services, thread: AgentId) -> int:
    """Erase a thread and the work that it has arranged. Returns the number of runs. Raises `ThreadBusy`."""
    store = services.store
    records = RecordSet(services.store, thread.tenant, SHELF)
    await attribution.fill_in(store, thread.tenant, unfinished_only=True)
    newest = await store.runs.find(thread.tenant, agent=thread.name, thread=thread.key, limit=1)
    key = new_id()
    intent = {"agent": thread.name, "thread": thread.key, "runs": [run.id for run in newest]}
    await records.put(key, intent, None, await store.database_time() + GRACE)
    erased = await erase(services, thread)
    if erased is not None:
        await _clear_later_work(store, thread)
    await records.remove(key)
    if erased is None:
        raise ThreadBusy(
            f"Thread {thread.key} of {thread.name} has an unfinished run or an open doubt, or its budget "
            "still binds a detached run. Cancel or settle that, and delete it again."
        )
    await _scrub(store)
    return erased


async def finish_deletion(services: Services, slip: Slip) -> None:
    """Do the rest of a `delete` whose process has died. If it had erased no run yet, nothing is erased."""
    store = services.store
    tenant = slip.tenant
    intent = services.store.codec.decode(slip.data)
    if not any([await store.runs.get(tenant, run_id) for run_id in intent["runs"]]):
        await _clear_later_work(store, AgentId(tenant, intent["agent"], intent["thread"]))
        if services.artifacts:
            await services.artifacts.sweep(tenant)
    await RecordSet(store, tenant, SHELF).remove(slip.key)
    await _scrub(store)


async def prune(services: Services, tenant: str, before: float) -> int:
    """Erase the threads that have been idle since `before`. Returns their number."""
    store = services.store
    last = AgentId(tenant, "", "")
    pruned = 0
    await attribution.fill_in(store, tenant, unfinished_only=True)
    while threads := await store.runs.threads(last, before, PAGE):
        for thread in threads:
            # A thread that has arranged later work is waiting, and that work will need its history.
            if await schedules.find(store, tenant, schedules.prefix(thread)):
                continue
            if await erase(services, thread, before):
                pruned += 1
        last = threads[-1]
    if services.artifacts:
        await services.artifacts.sweep(tenant)
    await _scrub(store)
    return pruned


async def _clear_later_work(store: Store, thread: AgentId) -> None:
    await schedules.clear(store, thread)
    await store.follows.unfollow(thread, None)


async def _scrub(store: Store) -> None:
    if store.erasure:
        await store.erasure.scrub()
