"""`perdure check-replay`, which changes nothing."""

import sys
from collections.abc import Coroutine
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from perdure.fabric.internals import ReplayReport, RuntimeInternals
from perdure.infrastructure.serving_factory import App
from perdure.kernel.core.options import checked_name
from perdure.serving.cli import wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.loading import load_all
from perdure.serving.cli.options import AgentNames, Json, Url
from perdure.serving.cli.terminal import err, out


def check_replay(
    names: AgentNames = None,
    url: Url = None,
    tenant: Annotated[
        str | None, typer.Option("--tenant", metavar="NAME", help="Only this one's runs. By default all.")
    ] = None,
    as_json: Json = False,
) -> Coroutine[Any, Any, Exit]:
    """Before a deploy, replay every tenant's unfinished runs against this code.

    Nothing is performed or written. Exits with 1 if a run would be blocked.
    """
    if tenant is not None:
        checked_name(tenant, "The tenant")
    database = Database(url)
    database.check_exists()
    with redirect_stdout(sys.stderr):  # what the user's code prints is no part of the report
        app = load_all(names)
    return _check(database, app, tenant, as_json)


async def _check(database: Database, app: App, tenant: str | None, as_json: bool) -> Exit:
    # Code that is not deployed yet must not migrate the database that it looks at.
    async with app.connect(database.url, worker=False, migrate=False) as rt:
        with redirect_stdout(sys.stderr):
            report = await RuntimeInternals(rt).check_replay(tenant)
    if as_json:
        diverged = [asdict(run) for run in report.diverged]
        unchecked = dict(report.unchecked)
        out.json(
            {"ok": not diverged, "checked": report.checked, "diverged": diverged, "unchecked": unchecked}
        )
    else:
        _print(report, database, tenant)
    return Exit.FAILED if report.diverged else Exit.OK


def _print(report: ReplayReport, database: Database, tenant: str | None) -> None:
    for run in report.diverged:
        out.say(f"Run {run.run_id} of {run.agent} would be blocked: {run.reason}.")
        out.say("  " + replace(database, tenant=run.tenant).command("show", run.run_id))
    checked = wording.count(report.checked, "unfinished run")
    whose = f"the tenant {tenant}" if tenant else "all tenants"
    out.say(f"Replayed {checked} of {whose}: {len(report.diverged):,} would be blocked.")
    for agent, runs in sorted(report.unchecked.items()):
        err.say(f"Not checked: {wording.count(runs, 'unfinished run')} of {agent}, which this code lacks.")
