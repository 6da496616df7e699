"""`perdure rewind`."""

from typing import Annotated

import typer

from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import Status
from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, RunId, Tenant, Url
from perdure.serving.cli.terminal import out


async def rewind(
    run_id: RunId,
    to: Annotated[
        int,
        typer.Option(
            "--to", metavar="SEQ", help="The first event that is not kept. `perdure show` numbers them."
        ),
    ],
    new_id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="The new run's id. The same again gives the same run."),
    ] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Start a new run from an event of an ended one.

    A call that the old run made gets its recorded result. Any other call of that tool needs an approval.
    """
    database = Database(url, tenant)
    async with database.client() as rt:
        new = await (await rt.get(run_id)).rewind(to, new_id)
        state = await new.state()
    if as_json:
        out.json(state)
        return
    if state.status.ended or state.status is Status.BLOCKED:
        out.say(
            f"Run {new.id} is the rewind of {run_id} to event {to}. Its status is already {state.status}."
        )
        out.say("To rewind once more, give another --id.")
    else:
        out.say(
            f"Run {new.id} goes on from event {to} of {run_id}, on a worker that has the agent {state.agent}."
        )
    out.say(f"To follow it: {database.command('show', new.id)}")
