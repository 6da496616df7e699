"""`perdure migrate`, `restored`, `prune` and `forget`."""

from dataclasses import replace
from typing import Annotated

import typer

from perdure.fabric.internals import RuntimeInternals, hold_unfinished_runs
from perdure.infrastructure.serving_factory import load, open_backend, pending_sql
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli import options, wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.options import Json, Tenant, Url
from perdure.serving.cli.terminal import err, out


async def migrate(
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and change nothing.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 if a migration is needed, and change nothing.")
    ] = False,
    url: Url = None,
    as_json: Json = False,
) -> Exit:
    """Bring the database's schema up to date."""
    Database(url).check_durable()
    pending = await pending_sql(load(url=url))
    applies = bool(pending) and not (sql or check)
    if applies:
        async with open_backend(url, migrate=True):
            pass
    count = wording.count(len(pending), "migration")
    if as_json:
        out.json({"applied": len(pending) if applies else 0, "pending": [] if applies else pending})
    elif pending and sql:
        out.write("BEGIN;\n" + "\n".join(pending) + "COMMIT;\n")
    elif pending:
        out.say(f"Applied {count}." if applies else f"The database needs {count}. Run: perdure migrate")
    else:
        (err if sql else out).say("The schema is up to date.")
    return Exit.FAILED if check and pending else Exit.OK


async def restored(url: Url = None, as_json: Json = False) -> None:
    """After a restore from an older copy, hold every unfinished run's next once call as a doubt."""
    database = Database(url)
    async with database.client() as rt:
        held = await hold_unfinished_runs(RuntimeInternals(rt).store)
    if as_json:
        out.json({"runs": held})
    else:
        out.say(f"Held {wording.count(held, 'unfinished run')}, over all tenants.")
        listing = replace(database, tenant="NAME").command("requests")
        err.say(f"Start the workers. `{listing}` lists a tenant's doubts as they come.")
        err.say(f"`{database.command('tenants')}` names the tenants.")


async def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="How long idle, such as 90m, 12h, 30d or 2w.")
    ],
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Erase the threads that have been idle for so long, with their runs and children."""
    age = options.age(older_than, "--older-than")
    async with Database(url, tenant).client() as rt:
        pruned = await rt.prune(older_than=age)
    if as_json:
        out.json({"threads": pruned})
    else:
        out.say(f"Erased {wording.count(pruned, 'thread')} of tenant {tenant}.")


async def forget(
    caller: Annotated[str, typer.Argument(metavar="CALLER", help="The person's id, as their runs have it.")],
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
    as_json: Json = False,
) -> None:
    """Cancel a person's runs, and erase their threads, memories, facts, schedules and tokens."""
    async with Database(url, tenant).client_of_all_tenants() as rt:
        erased = await rt.tenant(tenant).forget(caller)
        elsewhere = [
            each for each in await rt.tenants() if await rt.tenant(each).runs(caller=caller, limit=1)
        ]
    if as_json:
        out.json({"threads": erased})
    elif not erased:
        out.say(f"Tenant {tenant} has no thread of {caller}. Anything else of theirs there is erased.")
        err.say("If you expected threads, check the id, --tenant and --url.")
    else:
        out.say(f"Erased {caller} from tenant {tenant}, with {wording.count(erased, 'thread')}.")
    for other in elsewhere:
        again = Database(url, other).command("forget", caller)
        err.say(f"Tenant {other} still has runs of a caller {caller}. If that is the same person: {again}")
