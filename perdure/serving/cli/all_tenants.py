"""The option `--all-tenants`."""

import functools
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.option_groups import add_option
from perdure.serving.cli.terminal import err, out, styled

AllTenants = Annotated[bool, typer.Option("--all-tenants", help="Every tenant that has a run.")]

Command = Callable[..., Awaitable[Exit | None]]


def check_alone(tenant: str, *ids: str | None) -> None:
    """Refuse the options that mean something within one tenant only."""
    if tenant != DEFAULT_TENANT:
        raise InvalidInput("Give --tenant or --all-tenants, not both.")
    if any(ids):
        raise InvalidInput("An id belongs to one tenant. Give --tenant in place of --all-tenants.")


def for_each_tenant(command: Command) -> Command:
    """Give a command the option, which runs it for one tenant after another. The worst exit code counts."""

    @functools.wraps(command)
    async def invoke(all_tenants: bool = False, **options: Any) -> Exit | None:
        if not all_tenants:
            return await command(**options)
        check_alone(options["tenant"], *map(options.get, ("run_id", "parent", "after")))
        async with Database(options["url"]).client_of_all_tenants() as rt:
            tenants = await rt.tenants()
        worst = Exit.OK
        documents = []
        for tenant in tenants:
            if not options["as_json"]:
                out.say("" if tenant == tenants[0] else "\n", styled(f"Tenant {tenant}", "bold"))
            with out.holding_json() as held:
                worst = max(worst, await command(**{**options, "tenant": tenant}) or Exit.OK)
            documents += [{"tenant": tenant, **each} for each in held]
        if options["as_json"]:
            out.json(documents)
        elif not tenants:
            err.say("No tenant has a run.")
        return worst

    add_option(invoke, "all_tenants", AllTenants, False)
    return invoke
