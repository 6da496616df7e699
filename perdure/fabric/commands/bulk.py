"""Resumes or cancels every run that passes some filters.

The runs are chosen once, so one that fails again at once is not taken twice. Each is then read again just
before its turn, since the last of a long list waits for minutes. Nothing records how far a batch has come:
what it did to a run takes that run out of the next one's choice, or is harmless to do again.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

from perdure.fabric.commands import control, finding
from perdure.fabric.commands.filters import RunFilters, Wanted, checked
from perdure.fabric.commands.rewinding import rewinds_of
from perdure.fabric.log.codes import TROUBLED, code_of
from perdure.fabric.states import IN_DOUBT, UNFINISHED
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import Conflict, InvalidInput, RunEnded, RunNotFound
from perdure.kernel.core.options import checked_name, whole
from perdure.kernel.runtime.records import RunRecord, Status

RATE = 10
"""Runs a second. Each resumed run is likely to call a model, whose provider may only just have come back."""
MIN_RATE = 0.01
MAX_RATE = 1000
MAX_BATCH = 100_000
"""The most runs of one batch, as all of them are held in memory."""

_NEWEST = 20
"""The runs of a thread in which a later turn is looked for. Only delayed runs can come before that one."""


class BatchOptions(RunFilters, total=False):
    dry_run: bool
    rate: float
    limit: int
    after: str | None
    progress: Callable[[int, int], object] | None


@dataclass(frozen=True, slots=True)
class Batch:
    """What `resume_all` or `cancel_all` did, or in a dry run would do."""

    done: tuple[str, ...]
    """The runs' ids, newest first."""
    skipped: Mapping[str, str]
    """Why, for each run that matched and was left as it is."""
    dry_run: bool
    next: str | None
    """If `limit` cut the batch short, the `after` that continues it."""


class Verb(NamedTuple):
    name: str
    statuses: Set[Status]
    follows_parent: Callable[[RunRecord], bool]
    """Whether doing this to a run above that one does it to that one too."""
    objection: Callable[[Store, RunRecord], Awaitable[str | None]]


async def why_not_resume(store: Store, run: RunRecord) -> str | None:
    """What a resume would refuse or could not mend. It is asked first so that a dry run can say so."""
    control.check_format(run)
    if run.status is Status.BLOCKED:
        return "It waits for a doubt to be settled." if await code_of(store, run) == IN_DOUBT else None
    if len(run.lineage) > 1:
        return f"It is a child, which only a resume of its root, {run.lineage[0]}, continues."
    newest = await store.runs.find(run.tenant, agent=run.agent, thread=run.thread, limit=_NEWEST)
    if not any(each.turn > run.turn for each in newest):
        return None
    if rewinds := await rewinds_of(store, run):
        return f"It was rewound as {rewinds[-1]}."
    return "Its thread has a later run."


async def _no_objection(store: Store, run: RunRecord) -> None:
    """Every unfinished run can be cancelled."""


RESUME = Verb("resume", TROUBLED, lambda run: run.status is Status.FAILED, why_not_resume)
# A child that was cancelled first would hand its parent an error, and the parent might act on that.
CANCEL = Verb("cancel", UNFINISHED, lambda run: True, _no_objection)


async def apply(
    store: Store, tenant: str, verb: Verb, act: Callable[[str], Awaitable[None]], options: BatchOptions
) -> Batch:
    """Call `act` with the id of each run that is chosen."""
    filters = options.copy()
    dry_run = bool(filters.pop("dry_run", False))
    pause = 1 / _checked_rate(filters.pop("rate", RATE))
    limit = whole(filters.pop("limit", MAX_BATCH), "limit", 1, MAX_BATCH)
    after = filters.pop("after", None)
    progress = filters.pop("progress", None)
    if not (progress is None or callable(progress)):
        raise InvalidInput("progress= cannot be called. Give a function that takes done and total.")
    wanted = _narrowed(checked(store, filters), verb)
    after = None if after is None else checked_name(after, "after")
    found = await finding.find(store, tenant, wanted, after, limit + 1)
    runs = await _tops(store, tenant, verb, wanted, found[:limit])

    done: list[str] = []
    skipped: dict[str, str] = {}
    not_before = time.monotonic()
    for number, chosen in enumerate(runs, 1):
        if not dry_run:
            await asyncio.sleep(not_before - time.monotonic())
        try:
            run = chosen if dry_run else await store.run(tenant, chosen.id)
            why = await verb.objection(store, run) if wanted.fits(run) else f"It is {run.status} by now."
            if not (why or dry_run):
                not_before = time.monotonic() + pause
                await act(run.id)
        except (Conflict, RunEnded, RunNotFound) as error:
            why = str(error)
        if why:
            skipped[chosen.id] = why
        else:
            done.append(chosen.id)
        if progress:
            progress(number, len(runs))
    return Batch(tuple(done), skipped, dry_run, found[limit - 1].id if len(found) > limit else None)


def _checked_rate(rate: float) -> float:
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not MIN_RATE <= rate <= MAX_RATE:
        raise InvalidInput(f"rate is {rate!r}. Give the runs a second, from {MIN_RATE} to {MAX_RATE:,}.")
    return rate


def _narrowed(wanted: Wanted, verb: Verb) -> Wanted:
    if wanted.statuses is None:
        return replace(wanted, statuses=verb.statuses)
    if not wanted.statuses <= verb.statuses:
        known = ", ".join(each for each in Status if each in verb.statuses)
        raise InvalidInput(f"No run of that status can take a {verb.name}. Give one of: {known}.")
    return wanted


async def _tops(
    store: Store, tenant: str, verb: Verb, wanted: Wanted, runs: Sequence[RunRecord]
) -> list[RunRecord]:
    """The runs, without those that follow an ancestor which matches too, in this batch or the next."""
    matched = {run.id for run in runs}
    others = {id for run in runs if verb.follows_parent(run) for id in run.lineage[:-1]} - matched
    ancestors = [run for id in others if (run := await store.runs.get(tenant, id))]
    matched |= {run.id for run in await finding.matching(store, tenant, wanted, ancestors)}
    return [run for run in runs if not verb.follows_parent(run) or matched.isdisjoint(run.lineage[:-1])]
