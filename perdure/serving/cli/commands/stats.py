"""`perdure stats`."""

from collections.abc import Iterator, Mapping
from typing import Annotated

import typer

from perdure.fabric.internals import COST, DOWNTIME, MEASURES, RETRIEVAL, Figure, Stats
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import Status
from perdure.kernel.runtime.telemetry import Measure
from perdure.serving.cli import options, wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, Tenant, Url
from perdure.serving.cli.terminal import err, out


async def stats(
    since: Annotated[str, typer.Option(metavar="AGE", help="How far back, such as 90m or 7d.")] = "24h",
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs of this agent.")] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Show how recent runs ended, what waits now, and steps, cost, errors and searches."""
    age = options.age(since, "--since")
    async with Database(url, tenant).client(expects_runs=True) as rt:
        found = await rt.stats(since=age, agent=agent)
    if as_json:
        out.json(found)
    else:
        for line in _headlines(found):
            out.say(line)
        figures = {measure: getattr(found, measure.name) for measure in MEASURES}
        # Most agents search nothing, and six empty rows would say only that.
        rows = [
            _row(each, figure)
            for each, figure in figures.items()
            if figure.count or each.name not in RETRIEVAL
        ]
        out.columns(rows, ["FIGURE", "VALUE", "MAX", "SAMPLES"])
    if found.truncated:
        err.say("There was too much to read, so the oldest runs are left out. Narrow --since or --agent.")


def _headlines(found: Stats) -> Iterator[str]:
    """The worst news first."""
    runs = f"{wording.count(found.runs, 'run')} since {wording.moment(found.since)}"
    if failed := found.outcomes[Status.FAILED]:
        yield f"{failed:,} of {wording.count(found.runs, 'run')} failed: {_listed(found.failures)}"
    if found.now and found.now.blocked:
        blocked = wording.count(sum(found.now.blocked.values()), "run")
        yield f"{blocked} blocked now: {_listed(found.now.blocked)}"
    yield f"{runs}: {_listed(found.outcomes)}" if found.runs else runs
    if found.now and (age := found.now.oldest_queued_run_age) is not None:
        queued = wording.count(found.now.queue_depth, "run")
        yield f"{queued} waiting for a worker, the oldest for {wording.duration(age)}"
    if found.now and (age := found.now.oldest_open_request_age) is not None:
        yield f"The oldest open request has waited for {wording.duration(age)}"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name or 'with no code'}" for name, count in counts.items() if count)


def _row(measure: Measure, figure: Figure) -> list[str]:
    most = "" if measure.unit == "1" else _shown(measure, figure.max)
    return [measure.name.replace("_", " "), _shown(measure, figure.value), most, f"{figure.count:,}"]


def _shown(measure: Measure, value: float | None) -> str:
    if value is None:
        return "-"
    if measure is COST:
        return wording.cost(value)
    if measure.unit == "{score}":
        return f"{value:.2f}"
    if measure is DOWNTIME:
        return wording.duration(value)
    return f"{value:.1%}" if measure.unit == "1" else f"{value:,.1f}".removesuffix(".0")
