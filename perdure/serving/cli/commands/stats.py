"""`perdure stats`."""

from typing import Annotated

import typer

from perdure.fabric.internals import COST, DOWNTIME, MEASURES, Figure
from perdure.kernel.core.identity import DEFAULT_TENANT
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
    """Show steps, cost, errors, denials and recoveries of recent runs."""
    age = options.age(since, "--since")
    async with Database(url, tenant).client() as rt:
        found = await rt.stats(since=age, agent=agent)
    if as_json:
        out.json(found)
    else:
        out.say(f"{wording.count(found.runs, 'run')} since {wording.moment(found.since)}")
        rows = [_row(measure, getattr(found, measure.name)) for measure in MEASURES]
        out.columns(rows, ["FIGURE", "VALUE", "MAX", "SAMPLES"])
    if found.truncated:
        err.say("There was too much to read, so the oldest runs are left out. Narrow --since or --agent.")


def _row(measure: Measure, figure: Figure) -> list[str]:
    most = "" if measure.unit == "1" else _shown(measure, figure.max)
    return [measure.name.replace("_", " "), _shown(measure, figure.value), most, f"{figure.count:,}"]


def _shown(measure: Measure, value: float | None) -> str:
    if value is None:
        return "-"
    if measure is COST:
        return wording.cost(value)
    if measure is DOWNTIME:
        return wording.duration(value)
    return f"{value:.1%}" if measure.unit == "1" else f"{value:,.1f}".removesuffix(".0")
