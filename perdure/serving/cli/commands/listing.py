"""`perdure runs` and `perdure requests`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from perdure.fabric.internals import Request
from perdure.fabric.run import RunState
from perdure.kernel.core.commands import option
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.serving.cli import views, wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.options import After, Json, Limit, OfRun, Tenant, Url
from perdure.serving.cli.terminal import Part, err, out


async def runs(
    status: Annotated[Status | None, typer.Option(help="Only those with this status.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this agent.")] = None,
    thread: Annotated[str | None, typer.Option(metavar="NAME", help="Only those on this thread.")] = None,
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    async with Database(url, tenant).client() as rt:
        found = await rt.runs(status=status, agent=agent, thread=thread, limit=limit, after=after)
    if as_json:
        out.json(found)
    elif found:
        rows = [_row(state) for state in found]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        out.columns([[row[name] for name in header] for row in rows], header)
    _footnote(found, limit, "runs", tenant)


async def requests(
    kind: Annotated[RequestKind | None, typer.Option(help="Only those of this kind.")] = None,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Only those for this addressee.")] = None,
    run: OfRun = None,
    limit: Limit = 100,
    after: After = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """List what waits for a person, oldest first."""
    database = Database(url, tenant)
    async with database.client() as rt:
        found = await rt.requests(kind=kind, to=to, run_id=run, limit=limit, after=after)
    if as_json:
        out.json(found)
    else:
        views.list_requests(out, found, database)
    _footnote(found, limit, "open requests", tenant)


def _row(state: RunState) -> dict[str, Part]:
    """The cells by their column. A column that is empty for every run is not printed."""
    return {
        "RUN": state.id,
        "AGENT": state.agent,
        "STATUS": views.status(state),
        "STARTED": wording.moment(state.created_at),
        "TOKENS": f"{state.usage.tokens:,}",
        "COST": wording.cost(state.usage.cost),
        "CHILD OF": state.parent or "",
        "REASON": wording.brief(state.reason, wording.EXPLAINED),
    }


def _footnote(found: Sequence[RunState | Request], limit: int, what: str, tenant: str) -> None:
    if not found:
        err.say(wording.none_in(tenant, what))
    elif len(found) == limit:
        err.say(f"There may be more. For the next page, add {option('after', found[-1].id)}")
