"""Tools' blobs outside the database. The database notes which runs have any, so a crash strands none."""

from collections.abc import AsyncIterator, Sequence

from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.storage.blobs import OutsideBlobStore

SHELF = "artifacts"


class Artifacts:
    def __init__(self, store: Store, outside: OutsideBlobStore) -> None:
        self._store, self._outside = store, outside
        self.get, self.delete = outside.get, outside.delete

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        await RecordSet(self._store, tenant, SHELF).put(run_id, {}, None)
        await self._outside.put(tenant, run_id, key, data)
        if await self._store.is_erased(tenant, run_id):  # a tool can outlive its run
            await self._outside.erase(tenant, run_id)
            await RecordSet(self._store, tenant, SHELF).remove(run_id)

    async def erase(self, tenant: str, run_ids: Sequence[str]) -> None:
        shelf = RecordSet(self._store, tenant, SHELF)
        for run_id in run_ids:
            if await shelf.get(run_id):
                await self._outside.erase(tenant, run_id)
                await shelf.remove(run_id)

    async def sweep(self, tenant: str) -> None:
        """Erase those whose run is gone."""
        async for run_id in left_behind(self._store, tenant):
            await self.erase(tenant, [run_id])


async def left_behind(store: Store, tenant: str) -> AsyncIterator[str]:
    """The runs that have been erased without their artifacts."""
    async for slip in RecordSet(store, tenant, SHELF).all():
        if not await store.runs.get(tenant, slip.key):
            yield slip.key
