"""Tools' blobs outside the database. The database notes which runs have any, so a crash strands none."""

from collections.abc import AsyncIterator, Sequence

from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.storage.blobs import OutsideBlobStore

SHELF = "artifacts"


class Artifacts:
    """A blob store outside the database, with a record in the database for each run that uses it.

    The record is written before the first blob and removed after the last, so erasing can always find them.
    """

    def __init__(self, store: Store, outside: OutsideBlobStore) -> None:
        self._store = store
        self._outside = outside
        self.get = outside.get
        self.delete = outside.delete

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        await RecordSet(self._store, tenant, SHELF).put(run_id, {}, None)
        await self._outside.put(tenant, run_id, key, data)
        if await self._store.is_erased(tenant, run_id):  # a tool can outlive its run
            await self._outside.erase(tenant, run_id)
            await RecordSet(self._store, tenant, SHELF).remove(run_id)

    async def erase(self, tenant: str, run_ids: Sequence[str]) -> None:
        records = RecordSet(self._store, tenant, SHELF)
        for run_id in run_ids:
            if await records.get(run_id):
                await self._outside.erase(tenant, run_id)
                await records.remove(run_id)

    async def sweep(self, tenant: str) -> None:
        """Erase the artifacts of the runs that are gone."""
        async for run_id in left_behind(self._store, tenant):
            await self.erase(tenant, [run_id])


async def left_behind(store: Store, tenant: str) -> AsyncIterator[str]:
    """The runs that have been erased without their artifacts."""
    async for slip in RecordSet(store, tenant, SHELF).all():
        if not await store.runs.get(tenant, slip.key):
            yield slip.key
