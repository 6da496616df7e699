"""Reads a run's first event, which says who asked for what, without loading the rest of its log."""

from typing import cast

from perdure.fabric.log.events import RunStarted
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import RunNotFound
from perdure.kernel.runtime.records import RunRecord


async def start_of(store: Store, run: RunRecord) -> RunStarted:
    entries = await store.events.read(run.tenant, run.id, 0, 1)
    if not entries:
        raise RunNotFound(f"Run {run.id} has been erased.")
    return cast(RunStarted, await store.data(run.tenant, run.id, entries[0]))
