"""A tenant's figures, worked out from its runs' events when they are asked for.

Nothing is counted ahead, so runs pay nothing for this. Reading is bounded instead: it goes from the newest
run back, and stops at `MAX_RUNS` or `MAX_EVENTS`. `telemetry/measures.py` defines each figure.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.storage.store import Store
from perdure.fabric.telemetry.measures import MEASURES, Tally
from perdure.kernel.core.errors import InvalidInput, RunNotFound
from perdure.kernel.core.options import Duration, seconds
from perdure.kernel.runtime.records import RunRecord

MAX_RUNS = 10_000
MAX_EVENTS = 200_000
"""With `MAX_RUNS`, this bounds how long one call keeps the database and the event loop busy."""
BLOB_EVENTS = 200
"""An event that is large enough to be stored apart counts as this many."""

PERIODS = 24
"""The parts of the series: hours, for the default of a day."""
PAGE = 200
"""The runs or events of one read. Other tasks get to move between two reads."""


@dataclass(frozen=True, slots=True)
class Figure:
    """`value` is the mean of `count` samples, or None if there are none. A rate's samples are 0 or 1."""

    value: float | None = None
    count: int = 0
    total: float = 0.0
    max: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Period:
    """`runs` is how many started in it."""

    since: datetime
    until: datetime
    runs: int
    steps_per_run: Figure
    cost_per_run: Figure
    tool_error_rate: Figure
    policy_deny_rate: Figure
    recovery_rate: Figure
    time_to_recovery: Figure
    context_size: Figure
    evidence_completeness: Figure
    intervention_rate: Figure


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats(Period):
    series: tuple[Period, ...]
    """The same figures for equal parts of the time, oldest first."""
    truncated: bool
    """A limit on reading was reached, so the oldest runs are left out."""


class _Sums:
    """The figures of one period so far."""

    def __init__(self) -> None:
        self.runs = 0
        self.figures = {measure.name: Figure() for measure in MEASURES}

    def add(self, name: str, value: float) -> None:
        old = self.figures[name]
        count = old.count + 1
        total = old.total + value
        self.figures[name] = Figure(total / count, count, total, max(value, old.max or 0.0))


class _Reading:
    """One pass over a tenant's runs, which adds each sample to the whole time and to its own period."""

    def __init__(self, store: Store, tenant: str, since: float, until: float) -> None:
        self._store = store
        self._tenant = tenant
        self._since = since
        self._width = (until - since) / PERIODS
        self._whole = _Sums()
        self._parts = [_Sums() for _ in range(PERIODS)]
        self._events = 0
        self._truncated = False

    async def read(self, agent: str | None) -> Stats:
        async for run in self._runs(agent):
            for sums in self._sums(run.created_at):
                sums.runs += 1
            with suppress(RunNotFound):  # it is being erased
                await self._count(run)
        edges = [datetime.fromtimestamp(self._since + self._width * n, UTC) for n in range(PERIODS + 1)]
        return Stats(
            since=edges[0],
            until=edges[-1],
            runs=self._whole.runs,
            series=tuple(
                Period(since=edges[n], until=edges[n + 1], runs=part.runs, **part.figures)
                for n, part in enumerate(self._parts)
            ),
            truncated=self._truncated,
            **self._whole.figures,
        )

    def _sums(self, at: float) -> tuple[_Sums, _Sums]:
        place = int((at - self._since) / self._width) if self._width else 0
        return self._whole, self._parts[min(max(place, 0), PERIODS - 1)]

    async def _runs(self, agent: str | None) -> AsyncIterator[RunRecord]:
        after = None
        while page := await self._store.runs.find(self._tenant, agent=agent, after=after, limit=PAGE):
            for run in page:
                if run.created_at < self._since:
                    return
                if self._whole.runs >= MAX_RUNS or self._events >= MAX_EVENTS:
                    self._truncated = True
                    return
                yield run
            after = page[-1].id

    async def _count(self, run: RunRecord) -> None:
        store = self._store
        tally = Tally(run.created_at)
        for after in range(1, run.seq, PAGE):
            for entry in await store.events.read(run.tenant, run.id, after, PAGE):
                if self._events >= MAX_EVENTS:
                    self._truncated = True
                    return
                data = store.codec.decode(entry.data)
                if data.get("blob"):
                    self._events += BLOB_EVENTS
                    data = await store.data(run.tenant, run.id, entry)
                else:
                    self._events += 1
                for measure, value in tally.add(DecodedEvent(entry.kind, entry.at, data)):
                    for sums in self._sums(entry.at):
                        sums.add(measure.name, float(value))
            await asyncio.sleep(0)


async def read(store: Store, tenant: str, since: datetime | Duration, agent: str | None) -> Stats:
    now = store.clock.now()
    if isinstance(since, datetime) and since.utcoffset() is None:
        raise InvalidInput("since= has no time zone. Give it one, or give a duration.")
    start = since.timestamp() if isinstance(since, datetime) else now - seconds(since, "since")
    if start > now:
        raise InvalidInput("since= is in the future. Give a time that has passed, or a duration.")
    return await _Reading(store, tenant, max(start, 0), now).read(agent)
