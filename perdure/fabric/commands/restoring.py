"""What an operator does after the database has gone back to an older copy (see `log/restore_hold.py`)."""

import asyncio

from perdure.fabric.commands.erasing import NO_LIMIT
from perdure.fabric.storage.committer import BATCH
from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import Store, new_id
from perdure.fabric.storage.subjects import RESTORED
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.records import RunRecord

_PLACE = (EVERY_TENANT, "restore")
_KEY = "latest"


async def hold_unfinished_runs(store: Store) -> int:
    """Hold those of every tenant, and give their number. Doing it again is harmless."""
    data = {"restore": new_id()}

    async def hold(run: RunRecord) -> bool:
        message = store.message(run.id, RESTORED, data)
        return (await store.send(run.tenant, run.id, run.lineage[0], unfinished=True, deliver=(message,))).ok

    held = 0
    runs = await store.scheduler.stranded({}, NO_LIMIT)  # with no agent named, that is all of them
    for start in range(0, len(runs), BATCH):
        held += sum(await asyncio.gather(*map(hold, runs[start : start + BATCH])))
    # Last, because the workers that have stopped go on when they see it.
    records = RecordSet(store, *_PLACE)
    while not await records.put(_KEY, {**data, "at": store.clock.now()}, await records.get(_KEY)):
        pass
    return held


async def hold_for_failed(store: Store, run: RunRecord) -> tuple[Message, ...]:
    """What to deliver as a failed run is resumed. A restore since may have lost an earlier resume."""
    slip = await RecordSet(store, *_PLACE).get(_KEY)
    restore = store.codec.decode(slip.data) if slip else None
    if restore is None or run.updated_at > restore["at"]:
        return ()
    return (store.message(run.id, RESTORED, {"restore": restore["restore"]}),)


async def latest_hold(store: Store) -> str | None:
    """A value that changes each time that the runs have been held. Raises `Unavailable`."""
    slip = await store.backend.register.get(*_PLACE, _KEY)
    return slip.stamp if slip else None
