"""Erasing whole idle threads, in transactions of a bounded size."""

from perdure.fabric.store import Store
from perdure.kernel.core.errors import ThreadBusy
from perdure.kernel.core.identity import AgentId

BATCH = 100
"""The most runs that one transaction erases."""


async def _erase(store: Store, thread: AgentId, before: float | None) -> int | None:
    """The number of runs erased, or None if the thread is not idle."""
    total = 0
    while (erased := await store.ask(lambda: store.backend.erase(thread, before, BATCH))) is not None:
        total += len(erased)
        if len(erased) < BATCH:
            return total
    return None


async def delete(store: Store, thread: AgentId) -> int:
    erased = await _erase(store, thread, None)
    if erased is None:
        raise ThreadBusy(
            f"Thread {thread.key} of {thread.name} has an unfinished run or an open doubt. "
            "Cancel or settle that, and delete it again."
        )
    await store.ask(lambda: store.backend.follows.unfollow(thread, None))
    return erased


async def prune(store: Store, tenant: str, before: float) -> int:
    last, pruned = AgentId(tenant, "", ""), 0
    while threads := await store.ask(lambda: store.backend.runs.threads(last, before, BATCH)):  # noqa: B023
        for thread in threads:
            pruned += bool(await _erase(store, thread, before))
        last = threads[-1]
    return pruned
