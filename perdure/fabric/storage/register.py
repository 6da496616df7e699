"""Small versioned records, which the kernel calls slips: schedules, tokens, publications under way.

A write names the version that it replaces, so of two writers one wins. A record may have a time at which it
is due by `Store.database_time`, and a worker then acts on it (see `workers/maintenance.py`). A constant named
`SHELF` is the value of the kernel's `Slip.shelf` for one kind of record.
"""

from collections.abc import AsyncIterator

from perdure.fabric.storage.store import Data, Store, new_id
from perdure.kernel.runtime.register import Slip

PAGE = 500
"""The records that one read gives, which bounds the memory of a listing."""

GRACE = 10
"""The seconds for which work is left to whoever has begun it, before any worker takes it over. Such work
can be repeated, so taking over too soon does no harm.
"""

EVERY_TENANT = ""
"""In place of a tenant, for the slips that belong to none. No tenant has the empty name."""

# The gateway writes these, and `forget` erases from them.
TOKEN_SHELF = "token"
DELIVERY_SHELF = "delivery"


class RecordSet:
    """One tenant's slips of one kind."""

    def __init__(self, store: Store, tenant: str, name: str) -> None:
        self._store = store
        self._place = (tenant, name)

    async def get(self, key: str) -> Slip | None:
        return await self._store.register.get(*self._place, key)

    async def put(
        self, key: str, data: Data, replacing: Slip | None, due: float | None = None
    ) -> Slip | None:
        """Returns the new slip, or None if somebody else has written since `replacing` was read."""
        slip = Slip(*self._place, key, new_id(), self._store.codec.encode(data), due)
        is_written = await self._store.register.put(slip, replacing.stamp if replacing else None)
        return slip if is_written else None

    async def remove(self, key: str) -> bool:
        return await self._store.register.remove(*self._place, key, None)

    async def all(self, prefix: str = "") -> AsyncIterator[Slip]:
        """The slips whose keys begin with `prefix` and are longer, in order."""
        after = prefix
        while page := await self._store.register.find(*self._place, after, PAGE):
            for slip in page:
                if not slip.key.startswith(prefix):
                    return
                yield slip
            after = page[-1].key
