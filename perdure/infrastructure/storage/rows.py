"""Records to and from the columns of both SQL backends, and the journal as a plain view of the log."""

from collections.abc import Callable, Sequence
from typing import Any

from perdure.kernel.core.options import MAX_NAME_BYTES
from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.backend import EventLog
from perdure.kernel.runtime.records import RunRecord, Spend, Status
from perdure.kernel.storage.history import Entry

SPEND_COLUMNS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cost", "seconds", "children"),
)


def spend_values(spend: Spend) -> tuple[Any, ...]:
    """The values of `SPEND_COLUMNS`, in that order."""
    usage = spend.usage
    tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return *tokens, usage.cost, spend.seconds, spend.children


def run_record(row: Sequence[Any], ids: Callable[[Any], tuple[str, ...]]) -> RunRecord:
    """A run, from the columns of `runs` in their order. `ids` reads a list as this backend stores it."""
    return RunRecord(
        tenant=row[0],
        id=row[1],
        agent=row[2],
        thread=row[3],
        lineage=ids(row[4]),
        format=row[5],
        priority=row[6],
        created_at=row[7],
        updated_at=row[8],
        status=Status(row[9]),
        reason=row[10],
        seq=row[11],
        base=row[12],
        epoch=row[13],
        mail=row[14],
        turn=row[15],
        admitted=bool(row[16]),
        rank=row[17],
        wake_at=row[18],
        wake_on_start=bool(row[19]),
        worker=row[20],
        last_commit=row[21],
        spend=Spend(Usage(row[22], row[23], row[24], row[25], row[26]), row[27], row[28]),
        caller=row[29],
        passed_by=ids(row[30]),
        code=row[31],
    )


def entry(row: Sequence[Any]) -> Entry:
    """An event, from a row that begins with seq, kind, at, data, spoken and link."""
    return Entry(row[0], row[1], row[2], row[3], bool(row[4]), row[5])


def last_with(prefix: str) -> str:
    """An upper bound for the names that begin with `prefix`: the highest character, of 4 bytes, repeated."""
    return prefix + "\U0010ffff" * (MAX_NAME_BYTES // 4)


PAGE = 1000
"""The events in one read. Most logs take one, and a long log does not hold a connection for long."""


async def read_span(log: EventLog, run: RunRecord, after: int) -> list[Entry]:
    """The run's events that follow `after`, up to `run.seq`."""
    entries: list[Entry] = []
    while after < run.seq and (page := await log.read(run.tenant, run.id, after, min(PAGE, run.seq - after))):
        entries += page
        after = page[-1].seq
    return entries


class LogJournal:
    """The `Journal` of a backend without a cache: a replay reads the event log itself."""

    def __init__(self, log: EventLog) -> None:
        self._log = log

    async def load(self, run: RunRecord) -> Sequence[Entry]:
        return await read_span(self._log, run, run.base - 1)
