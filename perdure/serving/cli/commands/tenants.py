"""`perdure tenants`."""

from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, Url
from perdure.serving.cli.terminal import err, out


async def tenants(url: Url = None, as_json: Json = False) -> None:
    """List the tenants that have a run."""
    async with Database(url).client_of_all_tenants() as rt:
        names = await rt.tenants()
    if as_json:
        out.json(names)
    elif names:
        for name in names:
            out.say(name)
    else:
        err.say("No tenant has a run.")
