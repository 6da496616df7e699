"""What an operator does after the database has gone back to an older copy (see `log/restore_hold.py`)."""

import asyncio

from perdure.fabric.storage.committer import BATCH
from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import Store, new_id
from perdure.fabric.storage.subjects import RESTORED
from perdure.kernel.runtime.records import RunRecord

_PLACE = (EVERY_TENANT, "restore")
_KEY = "latest"
_NO_LIMIT = 2**31 - 1


async def hold_unfinished_runs(store: Store) -> int:
    """Hold those of every tenant, and give their number. Doing it again is harmless."""
    data = {"restore": new_id()}

    async def hold(run: RunRecord) -> bool:
        message = store.message(run.id, RESTORED, data)
        return (await store.send(run.tenant, run.id, run.lineage[0], unfinished=True, deliver=(message,))).ok

    held = 0
    runs = await store.scheduler.stranded({}, _NO_LIMIT)  # with no agent named, that is all of them
    for start in range(0, len(runs), BATCH):
        held += sum(await asyncio.gather(*map(hold, runs[start : start + BATCH])))
    # Last, because the workers that have stopped go on when they see it.
    records = RecordSet(store, *_PLACE)
    while not await records.put(_KEY, data, await records.get(_KEY)):
        pass
    return held


async def latest_hold(store: Store) -> str | None:
    """A value that changes each time that the runs have been held. Raises `Unavailable`."""
    slip = await store.backend.register.get(*_PLACE, _KEY)
    return slip.stamp if slip else None
