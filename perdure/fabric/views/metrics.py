"""The whole deployment's levels and totals, for `/metrics`.

They are by agent and not by tenant, so that neither a scrape's cost nor its size grows with the tenants.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from perdure.fabric.log.notices import Audience
from perdure.fabric.storage.store import Store
from perdure.fabric.storage.totals import Counted
from perdure.fabric.telemetry import counting, levels
from perdure.kernel.runtime.census import Census
from perdure.kernel.runtime.records import Status

MAX_SERIES = 10_000
"""The series that one counter gives."""

_SOURCES = ("memory", "knowledge")
_COUNTERS: dict[Counted, Sequence[str]] = {
    counting.ENDED: [status.value for status in Status if status.ended],
    counting.FAILED: (),
    counting.UNDELIVERED: [audience.value for audience in Audience],
    counting.SEARCHES: _SOURCES,
    counting.MISSES: _SOURCES,
}
"""Each with the labels that are given at 0 beforehand, as a rate cannot see the first jump of a series."""


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    labels: Mapping[str, str]
    value: float


@dataclass(frozen=True, slots=True)
class Metric:
    """One family of samples, named as Prometheus names it."""

    name: str
    type: Literal["gauge", "counter", "summary"]
    help: str
    samples: tuple[Sample, ...]


async def read(store: Store, agents: Iterable[str]) -> list[Metric]:
    census = levels.census_of(store)
    await store.totals.write()
    ended = await census.totals(counting.ENDED.measure.name, MAX_SERIES)
    # An agent that has been scaled down to no worker keeps its series.
    found = await levels.read(store, {*agents, *(each.agent for each in ended)})
    known = [labels["agent"] for labels, _ in found[levels.WORKERS]]
    metrics = []
    for measure, values in found.items():
        name = f"perdure_{measure.name}" + ("_seconds" if measure.unit == "s" else "")
        metrics.append(Metric(name, "gauge", measure.meaning, tuple(Sample(name, *each) for each in values)))
    for counted, labels in _COUNTERS.items():
        name = f"perdure_{counted.measure.name}_total"
        zeros = {(agent, label): 0.0 for agent in known for label in labels}
        metrics.append(
            Metric(name, "counter", counted.measure.meaning, await _totals(census, counted, name, zeros))
        )
    for total, count in counting.SCORES.values():
        name = f"perdure_{total.measure.name}".removesuffix("_sum")
        sums = await _totals(census, total, f"{name}_sum", {})
        counts = await _totals(census, count, f"{name}_count", {})
        metrics.append(Metric(name, "summary", total.measure.meaning, sums + counts))
    return metrics


async def _totals(
    census: Census, counted: Counted, name: str, zeros: Mapping[tuple[str, str], float]
) -> tuple[Sample, ...]:
    stored = await census.totals(counted.measure.name, MAX_SERIES)
    values = {**zeros, **{(each.agent, each.label): each.value for each in stored}}
    return tuple(
        Sample(name, {"agent": agent, counted.label: label}, value)
        for (agent, label), value in sorted(values.items())
    )
