"""Records to and from the columns that both SQL backends give them."""

from collections.abc import Sequence
from typing import Any

from perdure.kernel.core.options import MAX_NAME_BYTES
from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.records import RunRecord, Spend, Status
from perdure.kernel.storage.history import Entry

SPEND_COLUMNS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("cost", "seconds", "children"),
)


def spend_values(spend: Spend) -> tuple[Any, ...]:
    usage = spend.usage
    tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return *tokens, usage.cost, spend.seconds, spend.children


def run_record(row: Sequence[Any], lineage: tuple[str, ...]) -> RunRecord:
    """From the columns of `runs`, in their order."""
    return RunRecord(
        tenant=row[0],
        id=row[1],
        agent=row[2],
        thread=row[3],
        lineage=lineage,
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
    )


def entry(row: Sequence[Any]) -> Entry:
    """From a row that begins with seq, kind, at, data, spoken and link."""
    return Entry(row[0], row[1], row[2], row[3], bool(row[4]), row[5])


def last_with(prefix: str) -> str:
    """No name that begins with the prefix sorts after this."""
    return prefix + "\U0010ffff" * (MAX_NAME_BYTES // 4)
