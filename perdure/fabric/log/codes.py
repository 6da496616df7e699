"""The code of a run's failure or block. Its row has that, unless format 1 wrote the row."""

from contextlib import suppress

from perdure.fabric.states import IN_DOUBT, stored_code
from perdure.fabric.storage.store import PAGE, Store
from perdure.kernel.core.errors import Conflict, RunNotFound
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RunRecord, Status

TROUBLED = frozenset({Status.FAILED, Status.BLOCKED})
"""The statuses that have a code."""


async def code_of(store: Store, run: RunRecord) -> str | None:
    """None if the run is neither failed nor blocked, or if its log is damaged."""
    if run.code or run.status not in TROUBLED:
        return run.code or None
    with suppress(Conflict, RunNotFound):
        return await _from_log(store, run)
    return None


async def _from_log(store: Store, run: RunRecord) -> str | None:
    if run.status is Status.FAILED:
        for entry in await store.events.read(run.tenant, run.id, run.seq - 1, 1):
            return stored_code((await store.data(run.tenant, run.id, entry)).get("code", "")) or None
        return None
    # A block is recorded once, however often the run is tried again. A doubt records none.
    for entry in reversed(await store.events.read(run.tenant, run.id, max(run.seq - PAGE, 0), PAGE)):
        if entry.kind == Kind.RUN_BLOCKED:
            blocked = await store.data(run.tenant, run.id, entry)
            if blocked["reason"].startswith(run.reason):
                return stored_code(blocked["code"])
    return IN_DOUBT
