"""Erasing whole idle threads, in transactions of a bounded size."""

from perdure.fabric.dispatch import schedules
from perdure.fabric.dispatch.services import Services
from perdure.kernel.core.errors import ThreadBusy
from perdure.kernel.core.identity import AgentId

BATCH = 100
"""The most runs that one transaction erases."""


async def _erase(services: Services, thread: AgentId, before: float | None) -> int | None:
    """The number of runs erased, or None if the thread is not idle."""
    store, total = services.store, 0
    while (erased := await store.ask(lambda: store.backend.erase(thread, before, BATCH))) is not None:
        if services.artifacts:
            await services.artifacts.erase(thread.tenant, erased)
        total += len(erased)
        if len(erased) < BATCH:
            return total
    return None


async def delete(services: Services, thread: AgentId) -> int:
    store, erased = services.store, await _erase(services, thread, None)
    if erased is None:
        raise ThreadBusy(
            f"Thread {thread.key} of {thread.name} has an unfinished run or an open doubt. "
            "Cancel or settle that, and delete it again."
        )
    await schedules.clear(store, thread)
    await store.ask(lambda: store.backend.follows.unfollow(thread, None))
    return erased


async def prune(services: Services, tenant: str, before: float) -> int:
    store, last, pruned = services.store, AgentId(tenant, "", ""), 0
    while threads := await store.ask(lambda: store.backend.runs.threads(last, before, BATCH)):  # noqa: B023
        for thread in threads:
            # A thread that has arranged later work is waiting, and that work will need its history.
            if not await schedules.find(store, tenant, schedules.prefix(thread)):
                pruned += bool(await _erase(services, thread, before))
        last = threads[-1]
    if services.artifacts:
        await services.artifacts.sweep(tenant)
    return pruned
