"""What today's run did otherwise than the recorded one."""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from perdure.fabric.recordings.format import RecordedCall, RecordedRun, Recording


class Difference(StrEnum):
    TOOLS = "tools"
    """A call or a wait is new, is gone, or is refused on one side only."""
    ARGUMENTS = "arguments"
    ORDER = "order"
    APPROVALS = "approvals"
    """A call needs more of them, or fewer."""
    OUTPUT = "output"
    STATUS = "status"
    """The run ended another way, or failed with another code."""


class Row(NamedTuple):
    """A recorded call beside today's. One of them may be missing."""

    agent: str
    before: RecordedCall | None
    after: RecordedCall | None
    differences: list[Difference]


def rows(before: Recording, after: Recording) -> Iterator[Row]:
    """The calls of each run of the tree. A child has the id of the recorded one that it stands for."""
    recorded = {run.id: run for run in before.runs}
    for run in after.runs:
        yield from _rows(recorded.pop(run.id, None), run)
    for gone in recorded.values():
        yield from (Row(gone.agent, call, None, [Difference.TOOLS]) for call in gone.calls)


def of_ending(before: Recording, after: Recording) -> list[Difference]:
    if (before.status, before.error and before.error.type) != (
        after.status,
        after.error and after.error.type,
    ):
        return [Difference.STATUS]
    return [Difference.OUTPUT] if before.output != after.output else []


def _rows(before: RecordedRun | None, after: RecordedRun) -> list[Row]:
    unpaired = list(before.calls) if before else []
    partners: dict[int, RecordedCall] = {}

    def pair(fits: Callable[[RecordedCall, RecordedCall], bool]) -> None:
        for place, new in enumerate(after.calls):
            for index, old in enumerate(() if place in partners else unpaired):
                if (old.kind, old.name) == (new.kind, new.name) and fits(old, new):
                    partners[place] = unpaired.pop(index)
                    break

    pair(lambda old, new: old.arguments == new.arguments)
    pair(lambda old, new: True)
    found = [
        Row(after.agent, partners.get(place), new, _of_call(partners.get(place), new))
        for place, new in enumerate(after.calls)
    ]
    _mark_order(found)
    found += [Row(after.agent, old, None, [Difference.TOOLS]) for old in unpaired]
    return sorted(found, key=lambda row: call.step if (call := row.after or row.before) else 0)


def _of_call(old: RecordedCall | None, new: RecordedCall) -> list[Difference]:
    if old is None:
        return [Difference.TOOLS]
    checks = {
        Difference.TOOLS: old.refused != new.refused,
        Difference.ARGUMENTS: old.arguments != new.arguments,
        Difference.APPROVALS: len(old.approvals) != len(new.approvals),
    }
    return [name for name, differs in checks.items() if differs]


def _mark_order(found: Sequence[Row]) -> None:
    """Mark each call that now comes after one which it came before. Calls of one step have no order."""
    pairs = [(row.after.step, row.before.step, row) for row in found if row.before and row.after]
    latest = 0
    for _, group in groupby(sorted(pairs, key=lambda each: each[0]), key=lambda each: each[0]):
        together = list(group)
        for _, was, row in together:
            if was < latest:
                row.differences.append(Difference.ORDER)
        latest = max(latest, *(was for _, was, _ in together))
