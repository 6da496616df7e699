"""`perdure signal`, `resume` and `cancel`."""

import re
from typing import Annotated

import typer

from perdure.agents.arriving import from_keyboard
from perdure.fabric.internals import BatchOptions
from perdure.fabric.run import RunState
from perdure.kernel.core.errors import RunEnded
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import batches, views
from perdure.serving.cli.database import Database
from perdure.serving.cli.option_groups import option_group
from perdure.serving.cli.options import Json, RunId, Tenant, Url
from perdure.serving.cli.terminal import out


async def signal(
    run_id: RunId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name given to ctx.receive.")],
    value: Annotated[
        str | None, typer.Argument(metavar="[VALUE]", help="JSON if it parses, or else text.")
    ] = None,
    signal_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="A second signal with this id is dropped.")
    ] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Send a signal to a run. It is kept until the run asks for it."""
    async with Database(url, tenant).client() as rt:
        run = await rt.get(run_id)
        # Read first: the signal wakes the run, which then has no reason until it waits again.
        before = await run.state()
        await run.signal(name, None if value is None else from_keyboard(value), id=signal_id)
    if as_json:
        out.json({"run_id": run_id, "signal": name})
    else:
        out.say(f"Run {run_id} has been sent the signal {name}.")
        awaited = re.match(rf"the signal {re.escape(name)}($|, until | \(and |; )", before.reason)
        if before.status is Status.WAITING and not awaited:
            out.say(f"It was waiting for {before.reason}")


@option_group("target", batches.chosen)
async def resume(
    target: str | BatchOptions,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Continue a blocked or failed run, or all that pass some filters.

    Every finished effect is kept. A doubt is not settled by this: see `perdure resolve`.
    """
    database = Database(url, tenant)
    if not isinstance(target, str):
        await batches.apply(
            database, lambda rt, given: rt.resume_all(**given), target, ("resume", "Resumed"), as_json
        )
        return
    async with database.client() as rt:
        run = await rt.get(target)
        before = await run.state()
        await run.resume()
        state = await run.state()
        is_held = any(pause.agent in (None, state.agent) for pause in await rt.pauses())
    if before.status in (Status.BLOCKED, Status.FAILED):
        news = f"Run {target} is resumed. A worker that has the agent {state.agent} will continue it."
        if is_held:
            news += f" A pause holds it for now: {database.command('pauses')}"
    else:
        news = f"Run {target} is {state.status}, so it needs no resuming."
    _tell(news, state, database, as_json)


@option_group("target", batches.chosen)
async def cancel(
    target: str | BatchOptions,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Kept in the run's log.")] = "",
    force: Annotated[
        bool,
        typer.Option("--force", help="End it now, with no worker. A `once` tool in flight is left in doubt."),
    ] = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Stop a run, or all that pass some filters."""
    database = Database(url, tenant)
    if not isinstance(target, str):
        wordings = "cancel", "Cancelled" if force else "Sent a cancel to"
        await batches.apply(
            database, lambda rt, given: rt.cancel_all(reason, force=force, **given), target, wordings, as_json
        )
        return
    async with database.client() as rt:
        run = await rt.get(target)
        await run.cancel(reason, force=force)
        state = await run.state()
    if state.status is Status.CANCELLED:
        news = f"Run {target} is cancelled."
    elif state.status.ended:
        raise RunEnded(f"Run {target} has already {state.status}, so there is nothing to cancel.")
    else:
        now = database.command("cancel", target, force=True)
        news = f"Run {target} is told to stop, and ends once a worker has seen that. To end it now: {now}"
    _tell(news, state, database, as_json)


def _tell(news: str, state: RunState, database: Database, as_json: bool) -> None:
    if as_json:
        out.json(state)
        return
    out.say(news)
    if state.requests:
        out.say("Still open:\n")
        views.list_requests(out, state.requests, database)
