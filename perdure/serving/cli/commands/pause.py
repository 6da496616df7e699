"""`perdure pause`, `unpause` and `pauses`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated

import typer

from perdure.fabric.internals import Pause
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli import wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, Tenant, Url
from perdure.serving.cli.terminal import err, out

AgentName = Annotated[str | None, typer.Argument(metavar="[AGENT]", help="An agent's or a workflow's name.")]
EveryAgent = Annotated[bool, typer.Option("--all", help="Every agent, in place of AGENT.")]
EveryTenant = Annotated[bool, typer.Option("--all-tenants", help="In every tenant, also in new ones.")]


async def pause(
    agent: AgentName = None,
    every_agent: EveryAgent = False,
    all_tenants: EveryTenant = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Hold an agent's runs, or a tenant's. Calls in flight finish, and no other effect starts."""
    _check_choice(agent, every_agent)
    database = Database(url, tenant)
    async with _client(database, all_tenants) as rt:
        await rt.pause(agent, all_tenants=all_tenants)
        in_force = await rt.pauses(all_tenants=all_tenants)
    if as_json:
        out.json(in_force)
    else:
        way_out = _unpausing(database, None if all_tenants else tenant, agent)
        out.say(f"Paused {_what(agent, tenant, all_tenants)}. To go on: {way_out}")


async def unpause(
    agent: AgentName = None,
    every_agent: EveryAgent = False,
    all_tenants: EveryTenant = False,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Lift a pause, and wake the runs that it has held."""
    _check_choice(agent, every_agent)
    database = Database(url, tenant)
    async with _client(database, all_tenants) as rt:
        was_paused = await rt.unpause(agent, all_tenants=all_tenants)
        in_force = await rt.pauses(all_tenants=all_tenants)
    if as_json:
        out.json(in_force)
        return
    what = _what(agent, tenant, all_tenants)
    out.say(f"Unpaused {what}." if was_paused else f"There was no pause of {what}.")
    if in_force:
        out.say("Still in force:\n")
        _list(database, in_force)


async def pauses(
    all_tenants: EveryTenant = False, url: Url = None, tenant: Tenant = DEFAULT_TENANT, as_json: Json = False
) -> None:
    """List what is paused."""
    database = Database(url, tenant)
    async with _client(database, all_tenants) as rt:
        in_force = await rt.pauses(all_tenants=all_tenants)
    if as_json:
        out.json(in_force)
    elif in_force:
        _list(database, in_force)
    elif all_tenants:
        err.say("Nothing is paused.")
    else:
        err.say(f"Nothing is paused in the tenant {tenant}. To look in all, add --all-tenants.")


def _check_choice(agent: str | None, every_agent: bool) -> None:
    if (agent is not None) == every_agent:
        raise InvalidInput("Give either an agent's name, or --all for every agent.")


@asynccontextmanager
async def _client(database: Database, all_tenants: bool) -> AsyncIterator[Runtime]:
    if all_tenants and database.tenant != DEFAULT_TENANT:
        raise InvalidInput("Give either --tenant or --all-tenants.")
    async with database.client_of_all_tenants() if all_tenants else database.client(expects_runs=True) as rt:
        yield rt


def _what(agent: str | None, tenant: str, all_tenants: bool) -> str:
    return f"{agent or 'every agent'} in {'all tenants' if all_tenants else f'tenant {tenant}'}"


def _unpausing(database: Database, tenant: str | None, agent: str | None) -> str:
    database = replace(database, tenant=tenant or DEFAULT_TENANT)
    return database.command("unpause", agent, all=agent is None, all_tenants=tenant is None)


def _list(database: Database, in_force: Sequence[Pause]) -> None:
    rows = [
        [
            each.tenant or "(all)",
            each.agent or "(all)",
            wording.moment(each.since),
            _unpausing(database, each.tenant, each.agent),
        ]
        for each in in_force
    ]
    out.columns(rows, ["TENANT", "AGENT", "SINCE", "TO GO ON"])
