"""`perdure resume` and `perdure cancel`."""

from typing import Annotated

import typer

from perdure.fabric.run import RunState
from perdure.kernel.core.errors import RunEnded
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import views
from perdure.serving.cli.database import DEFAULT_TENANT, Database
from perdure.serving.cli.options import Json, RunId, Tenant, Url
from perdure.serving.cli.terminal import out


async def resume(
    run_id: RunId, url: Url = None, tenant: Tenant = DEFAULT_TENANT, as_json: Json = False
) -> None:
    """Continue a blocked or failed run.

    Every finished effect is kept. A doubt is not settled by this: see `perdure resolve`.
    """
    database = Database(url, tenant)
    async with database.client() as rt:
        run = await rt.get(run_id)
        before = await run.state()
        await run.resume()
        state = await run.state()
    if before.status in (Status.BLOCKED, Status.FAILED):
        news = f"Run {run_id} is resumed. A worker that has the agent {state.agent} will continue it."
    else:
        news = f"Run {run_id} is {state.status}, so it needs no resuming."
    _tell(news, state, database, as_json)


async def cancel(
    run_id: RunId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Kept in the run's log.")] = "",
    force: Annotated[
        bool,
        typer.Option("--force", help="End it now, with no worker. A `once` tool in flight is left in doubt."),
    ] = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Stop a run."""
    database = Database(url, tenant)
    async with database.client() as rt:
        run = await rt.get(run_id)
        await run.cancel(reason, force=force)
        state = await run.state()
    if state.status is Status.CANCELLED:
        news = f"Run {run_id} is cancelled."
    elif state.status.ended:
        raise RunEnded(f"Run {run_id} has already {state.status}, so there is nothing to cancel.")
    else:
        now = database.command("cancel", run_id, "--force")
        news = f"Run {run_id} is told to stop, and ends once a worker has seen that. To end it now: {now}"
    _tell(news, state, database, as_json)


def _tell(news: str, state: RunState, database: Database, as_json: bool) -> None:
    if as_json:
        out.json(state)
        return
    out.say(news)
    if state.requests:
        out.say("Still open:\n")
        views.list_requests(out, state.requests, database)
