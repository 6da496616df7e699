"""`perdure runs` and `perdure requests`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from perdure.fabric.internals import Request, RunFilters
from perdure.fabric.run import RunState
from perdure.kernel.core.commands import option
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.kernel.runtime.records import RequestKind
from perdure.serving.cli import views, wording
from perdure.serving.cli.all_tenants import AllTenants, check_alone
from perdure.serving.cli.database import Database
from perdure.serving.cli.filters import typed_filters
from perdure.serving.cli.option_groups import option_group
from perdure.serving.cli.options import After, Json, Limit, OfRun, Tenant, Url
from perdure.serving.cli.terminal import Part, err, out


@option_group("filters", typed_filters)
async def runs(
    filters: RunFilters,
    limit: Limit = 50,
    after: After = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    all_tenants: AllTenants = False,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    if all_tenants:
        check_alone(tenant, filters["parent"], after)
    found: list[tuple[str, RunState]] = []
    async with Database(url).client_of_all_tenants() as rt:
        for name in await rt.tenants() if all_tenants else [tenant]:
            states = await rt.tenant(name).runs(**filters, limit=limit, after=after)
            found += [(name, state) for state in states]
            found = sorted(found, key=lambda each: each[1].created_at, reverse=True)[:limit]
    if as_json:
        out.json([state for _, state in found])
    elif found:
        rows = [{"TENANT": name if all_tenants else "", **_row(state)} for name, state in found]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        out.columns([[row[name] for name in header] for row in rows], header)
    what = "matching runs" if any(filters.values()) else "runs"
    _footnote([state for _, state in found], limit, what, None if all_tenants else tenant)


async def requests(
    kind: Annotated[RequestKind | None, typer.Option(help="Only those of this kind.")] = None,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Only those for this addressee.")] = None,
    run: OfRun = None,
    limit: Limit = 100,
    after: After = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    all_tenants: AllTenants = False,
    as_json: Json = False,
) -> None:
    """List what waits for a person, oldest first."""
    if all_tenants:
        check_alone(tenant, run, after)
    found: list[Request] = []
    async with Database(url).client_of_all_tenants() as rt:
        for name in await rt.tenants() if all_tenants else [tenant]:
            found += await rt.tenant(name).requests(kind=kind, to=to, run_id=run, limit=limit, after=after)
            found = sorted(found, key=lambda each: each.opened_at)[:limit]
    if as_json:
        out.json(found)
    else:
        for request in found:
            views.list_requests(out, [request], Database(url, request.tenant))
    _footnote(found, limit, "open requests", None if all_tenants else tenant)


def _row(state: RunState) -> dict[str, Part]:
    """The cells by their column. A column that is empty for every run is not printed."""
    return {
        "RUN": state.id,
        "AGENT": state.agent,
        "STATUS": views.status(state),
        "CODE": state.code or "",
        "STARTED": wording.moment(state.created_at),
        "TOKENS": f"{state.usage.tokens:,}",
        "COST": wording.cost(state.usage.cost),
        "CHILD OF": state.parent or "",
        "REASON": wording.brief(state.reason, wording.EXPLAINED),
    }


def _footnote(found: Sequence[RunState | Request], limit: int, what: str, tenant: str | None) -> None:
    """`tenant` is None for all of them."""
    if not found:
        err.say(wording.none_in(tenant, what) if tenant else f"No {what} in any tenant.")
    elif len(found) == limit and tenant:
        err.say(f"There may be more. For the next page, add {option('after', found[-1].id)}")
    elif len(found) == limit:
        err.say("There may be more. Raise --limit, or page through one tenant with --tenant and --after.")
