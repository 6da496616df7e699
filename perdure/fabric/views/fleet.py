"""Who is working, over all tenants, and what none of them can take."""

from dataclasses import dataclass

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.records import RunRecord, WorkerRecord

STRANDED = 100


@dataclass(frozen=True)
class Fleet:
    workers: list[WorkerRecord]
    stranded: list[RunRecord]


async def survey(backend: Backend) -> Fleet:
    workers = sorted(await backend.scheduler.workers(), key=lambda worker: worker.format)
    formats = {agent: worker.format for worker in workers for agent in worker.agents}
    return Fleet(workers, list(await backend.scheduler.stranded(formats, STRANDED)))
