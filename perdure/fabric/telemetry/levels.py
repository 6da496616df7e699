"""How many runs of all tenants are queued, running and blocked now, and how long they have waited."""

from collections import Counter
from collections.abc import Iterable, Mapping

from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.census import Census, Headcount
from perdure.kernel.runtime.records import Status
from perdure.kernel.runtime.telemetry import Measure

MAX_COUNTED = 10_000
"""Counting stops at this many queued runs of an agent, and blocked runs in all, which bounds a scrape."""

QUEUE = Measure("queue_depth", "{run}", "Runs that wait for a worker", ())
OLDEST_QUEUED = Measure("oldest_queued_run_age", "s", "The longest that a run has waited for a worker", ())
RUNNING = Measure("running_runs", "{run}", "Runs that a worker has", ())
BLOCKED = Measure("blocked_runs", "{run}", "Runs that need a person or other code", ())
WORKERS = Measure("workers", "{worker}", "Live workers", ())
OLDEST_REQUEST = Measure("oldest_open_request_age", "s", "The longest that a request has been open", ())

Level = tuple[Mapping[str, str], float]


def census_of(store: Store) -> Census:
    if store.census is None:
        raise ConfigError(
            "Metrics need a backend with the member `census`, and this one has none. "
            "Implement perdure.kernel.Census, or use a built-in backend."
        )
    return store.census


def age(store: Store, times: Iterable[float | None]) -> float | None:
    """The seconds since the earliest of the times, or None if there is none."""
    earliest = min((each for each in times if each is not None), default=None)
    return None if earliest is None else max(0.0, store.clock.now() - earliest)


async def read(store: Store, agents: Iterable[str]) -> dict[Measure, list[Level]]:
    """The gauges. `agents` and those of live workers are given at 0 too, which an autoscaler needs."""
    census = census_of(store)
    counts = await census.count(None, MAX_COUNTED)
    workers = Counter(agent for worker in await store.scheduler.workers() for agent in worker.agents)
    by_agent: dict[str, list[Headcount]] = {agent: [] for agent in (*agents, *workers)}
    for count in counts:
        by_agent.setdefault(count.agent, []).append(count)
    found: dict[Measure, list[Level]] = {QUEUE: [], OLDEST_QUEUED: [], RUNNING: [], BLOCKED: [], WORKERS: []}
    for agent, own in sorted(by_agent.items()):
        labels = {"agent": agent}
        found[QUEUE].append((labels, sum(each.runs for each in own if each.status is Status.QUEUED)))
        found[OLDEST_QUEUED].append((labels, age(store, (each.since for each in own)) or 0))
        found[RUNNING].append((labels, sum(each.runs for each in own if each.status is Status.RUNNING)))
        found[WORKERS].append((labels, workers[agent]))
        blocked = {each.code: each.runs for each in own if each.status is Status.BLOCKED}
        found[BLOCKED] += [({**labels, "code": code}, runs) for code, runs in sorted(blocked.items())]
    found[OLDEST_REQUEST] = [({}, age(store, [await census.oldest_request()]) or 0)]
    return found
