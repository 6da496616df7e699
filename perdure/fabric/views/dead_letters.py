"""The messages from outside that no run will use."""

from perdure.fabric.storage.store import Store
from perdure.fabric.storage.subjects import SIGNAL, SKIPPED, STEER
from perdure.kernel.messaging.message import Message


async def find(store: Store, tenant: str, after: tuple[str, int], limit: int) -> list[Message]:
    """By run and number. A skipped signal is listed at once, as its run may be waiting for a good one."""
    found = list(await store.inbox.dead(tenant, (SIGNAL, STEER, SKIPPED), after, limit))
    if store.catalog:
        found += await store.catalog.unread(tenant, SKIPPED, after, limit)
    by_place = {(each.run_id, each.number): each for each in found}
    return [by_place[place] for place in sorted(by_place)[:limit]]
