"""The live workers of all tenants, and the runs that none of them can take."""

from dataclasses import dataclass

from perdure.fabric.storage.store import Store
from perdure.fabric.views.all_runs import runs_with
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.records import RunRecord, Status, WorkerRecord

STRANDED = 100
"""The most such runs that are listed. They are read by a person, who needs only examples."""


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerRecord]
    stranded: list[RunRecord]


async def survey(backend: Backend) -> Fleet:
    workers = sorted(await backend.scheduler.workers(), key=lambda worker: worker.format)
    # The workers are sorted, so each agent gets the newest format that any of its workers reads.
    formats = {agent: worker.format for worker in workers for agent in worker.agents}
    return Fleet(workers, list(await backend.scheduler.stranded(formats, STRANDED)))


async def diverged_runs(store: Store) -> list[RunRecord]:
    """The runs that are blocked because no worker's code could replay them, as after a rollback."""
    found = []
    async for run in runs_with(store, {Status.BLOCKED}):
        if run.reason.startswith("diverged"):
            found.append(run)
        if len(found) == STRANDED:
            break
    return found
