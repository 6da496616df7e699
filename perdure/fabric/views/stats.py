"""A tenant's figures, worked out from its runs' events."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.storage.store import Store
from perdure.fabric.telemetry.measures import MEASURES, Tally
from perdure.kernel.core.errors import InvalidInput, RunNotFound
from perdure.kernel.core.options import Duration, seconds
from perdure.kernel.runtime.records import RunRecord

MAX_RUNS = 10_000
MAX_EVENTS = 200_000
BLOB_EVENTS = 200
"""An event that is large enough to be stored apart counts as this many."""

PERIODS = 24
PAGE = 200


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
    def __init__(self) -> None:
        self.runs = 0
        self.figures = {measure.name: Figure() for measure in MEASURES}

    def add(self, name: str, value: float) -> None:
        old = self.figures[name]
        count, total = old.count + 1, old.total + value
        self.figures[name] = Figure(total / count, count, total, max(value, old.max or 0.0))


class _Reading:
    def __init__(self, store: Store, tenant: str, since: float, until: float) -> None:
        self._store, self._tenant, self._since = store, tenant, since
        self._width = (until - since) / PERIODS
        self._whole, self._parts = _Sums(), [_Sums() for _ in range(PERIODS)]
        self._events, self._truncated = 0, False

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
        find, after = partial(self._store.backend.runs.find, self._tenant, agent=agent, limit=PAGE), None
        while page := await self._store.retrying(partial(find, after=after)):
            for run in page:
                if run.created_at < self._since:
                    return
                if self._whole.runs >= MAX_RUNS or self._events >= MAX_EVENTS:
                    self._truncated = True
                    return
                yield run
            after = page[-1].id

    async def _count(self, run: RunRecord) -> None:
        store, tally = self._store, Tally(run.created_at)
        for after in range(1, run.seq, PAGE):
            for entry in await store.events.read(run.tenant, run.id, after, PAGE):
                if self._events >= MAX_EVENTS:
                    self._truncated = True
                    return
                data = store.codec.decode(entry.data)
                self._events += BLOB_EVENTS if data.get("blob") else 1
                if data.get("blob"):
                    data = await store.data(run.tenant, run.id, entry)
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
