"""The journal as a plain view of the log."""

from collections.abc import Sequence

from perdure.kernel.runtime.backend import EventLog
from perdure.kernel.runtime.records import RunRecord
from perdure.kernel.storage.history import Entry

PAGE = 1000


async def read_span(log: EventLog, run: RunRecord, after: int) -> list[Entry]:
    """The run's events that follow `after`, up to `run.seq`."""
    entries: list[Entry] = []
    while after < run.seq and (page := await log.read(run.tenant, run.id, after, min(PAGE, run.seq - after))):
        entries += page
        after = page[-1].seq
    return entries


class LogJournal:
    def __init__(self, log: EventLog) -> None:
        self._log = log

    async def load(self, run: RunRecord) -> Sequence[Entry]:
        return await read_span(self._log, run, run.base - 1)
