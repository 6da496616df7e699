"""A tenant's figures, worked out from its runs' events when they are asked for.

Nothing is counted ahead, so runs pay nothing for this. Reading is bounded instead: it goes from the newest
run back, and stops at `MAX_RUNS` or `MAX_EVENTS`. `telemetry/measures.py` defines each figure.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from perdure.fabric.commands.finding import every_run
from perdure.fabric.log.codes import code_of
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.storage.store import Store
from perdure.fabric.telemetry import levels
from perdure.fabric.telemetry.measures import MEASURES, Tally
from perdure.kernel.core.errors import InvalidInput, RunNotFound
from perdure.kernel.core.options import Duration, seconds
from perdure.kernel.runtime.records import RunRecord, Status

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
    failure_rate: Figure = Figure()
    memory_miss_rate: Figure = Figure()
    memory_best_similarity: Figure = Figure()
    memory_best_keyword_score: Figure = Figure()
    knowledge_miss_rate: Figure = Figure()
    knowledge_best_similarity: Figure = Figure()
    knowledge_best_keyword_score: Figure = Figure()


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """What waits now, whenever it started. The ages are in seconds, and None if nothing waits."""

    blocked: Mapping[str, int]
    """The blocked runs, by code."""
    queue_depth: int
    """The runs that wait for a worker, and not for a time or for their thread."""
    oldest_queued_run_age: float | None
    oldest_open_request_age: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats(Period):
    """The figures that `rt.stats` gives for the runs that started in a period."""

    series: tuple[Period, ...]
    """The same figures for equal parts of the time, oldest first."""
    truncated: bool
    """A limit on reading was reached, so the oldest runs are left out."""
    outcomes: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The `runs`, by the status that they have now."""
    failures: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The failed ones by code, the commonest first."""
    now: Attention | None = field(default=None, hash=False)
    """None on a backend without `Census`."""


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
        outcomes = dict.fromkeys((status.value for status in Status), 0)
        failures: Counter[str] = Counter()
        async for run in self._runs(agent):
            outcomes[run.status] += 1
            for sums in self._sums(run.created_at):
                sums.runs += 1
            with suppress(RunNotFound):  # it is being erased
                if run.status is Status.FAILED:
                    failures[await code_of(self._store, run) or ""] += 1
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
            outcomes=outcomes,
            failures=dict(failures.most_common()),
            now=await _attention(self._store, self._tenant, agent),
            **self._whole.figures,
        )

    def _sums(self, at: float) -> tuple[_Sums, _Sums]:
        place = int((at - self._since) / self._width) if self._width else 0
        return self._whole, self._parts[min(max(place, 0), PERIODS - 1)]

    async def _runs(self, agent: str | None) -> AsyncIterator[RunRecord]:
        async for run in every_run(self._store, self._tenant, PAGE, agent=agent):
            if run.created_at < self._since:
                return
            if self._whole.runs >= MAX_RUNS or self._events >= MAX_EVENTS:
                self._truncated = True
                return
            yield run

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
                if "copied_from" in data:  # the original has counted it
                    continue
                for measure, value in tally.add(DecodedEvent(entry.kind, entry.at, data)):
                    for sums in self._sums(entry.at):
                        sums.add(measure.name, float(value))
            await asyncio.sleep(0)


async def _attention(store: Store, tenant: str, agent: str | None) -> Attention | None:
    if store.census is None:
        return None
    counts = [
        each for each in await store.census.count(tenant, levels.MAX_COUNTED) if agent in (None, each.agent)
    ]
    blocked: Counter[str] = Counter()
    for each in counts:
        if each.status is Status.BLOCKED:
            blocked[each.code] += each.runs
    return Attention(
        blocked=dict(blocked.most_common()),
        queue_depth=sum(each.runs for each in counts if each.status is Status.QUEUED),
        oldest_queued_run_age=levels.age(store, (each.since for each in counts)),
        oldest_open_request_age=levels.age(store, [await _first_request(store, tenant, agent)]),
    )


async def _first_request(store: Store, tenant: str, agent: str | None) -> float | None:
    """When the agent's oldest open request was opened, if it is among the tenant's first `MAX_RUNS`."""
    after = None
    for _ in range(MAX_RUNS // PAGE):
        page = await store.requests.find(tenant, after=after, limit=1 if agent is None else PAGE)
        for request in page:
            if agent is None or store.codec.decode(request.data)["agent"] == agent:
                return request.opened_at
        if len(page) < PAGE:
            break
        after = page[-1].id
    return None


async def read(store: Store, tenant: str, since: datetime | Duration, agent: str | None) -> Stats:
    now = store.clock.now()
    if isinstance(since, datetime) and since.utcoffset() is None:
        raise InvalidInput("since= has no time zone. Give it one, or give a duration.")
    start = since.timestamp() if isinstance(since, datetime) else now - seconds(since, "since")
    if start > now:
        raise InvalidInput("since= is in the future. Give a time that has passed, or a duration.")
    return await _Reading(store, tenant, max(start, 0), now).read(agent)
