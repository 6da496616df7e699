"""The live workers of all tenants, and the queued runs that none of them can take."""

from dataclasses import dataclass

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.records import RunRecord, WorkerRecord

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
