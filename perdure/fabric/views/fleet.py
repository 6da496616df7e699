"""The live workers of all tenants, and the runs that none of them can take."""

from dataclasses import dataclass

from perdure.fabric.log.codes import code_of
from perdure.fabric.storage.store import Store
from perdure.fabric.views.all_runs import runs_with
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.records import RunRecord, Status, WorkerRecord

STRANDED = 100
"""The most such runs that are listed. They are read by a person, who needs only examples."""
MAX_BLOCKED = 10_000
"""The most blocked runs that are looked at."""


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerRecord]
    stranded: list[RunRecord]


async def survey(backend: Backend) -> Fleet:
    workers = sorted(await backend.scheduler.workers(), key=lambda worker: worker.format)
    # The workers are sorted, so each agent gets the newest format that any of its workers reads.
    formats = {agent: worker.format for worker in workers for agent in worker.agents}
    return Fleet(workers, list(await backend.scheduler.stranded(formats, STRANDED)))


async def blocked_runs(store: Store) -> dict[str, list[RunRecord]]:
    """The blocked runs of all tenants by code, up to `STRANDED` of each, of the first `MAX_BLOCKED`."""
    found: dict[str, list[RunRecord]] = {}
    seen = 0
    async for run in runs_with(store, {Status.BLOCKED}):
        alike = found.setdefault(await code_of(store, run) or "", [])
        if len(alike) < STRANDED:
            alike.append(run)
        if (seen := seen + 1) == MAX_BLOCKED:
            break
    return found
