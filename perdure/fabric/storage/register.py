"""Small versioned records, which the kernel calls slips: schedules, tokens, publications under way."""

from collections.abc import AsyncIterator

from perdure.fabric.storage.store import Data, Store, new_id
from perdure.kernel.runtime.register import Slip

PAGE = 500

GRACE = 10
"""The seconds for which a chore is left to whoever has begun it, before any worker takes it over."""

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
        """Gives the new slip, or None if somebody else has written since `replacing` was read."""
        slip = Slip(*self._place, key, new_id(), self._store.codec.encode(data), due)
        is_written = await self._store.register.put(slip, replacing.stamp if replacing else None)
        return slip if is_written else None

    async def remove(self, key: str) -> bool:
        return await self._store.register.remove(*self._place, key, None)

    async def all(self, prefix: str = "") -> AsyncIterator[Slip]:
        """Those whose key goes on from `prefix`, in order."""
        after = prefix
        while page := await self._store.register.find(*self._place, after, PAGE):
            for slip in page:
                if not slip.key.startswith(prefix):
                    return
                yield slip
            after = page[-1].key
