"""`perdure policies`."""

from typing import Annotated

import typer

from perdure.serving.cli.database import Database
from perdure.serving.cli.options import Json, Url
from perdure.serving.cli.terminal import err, out


async def listed(context: typer.Context, url: Url = None, as_json: Json = False) -> None:
    """List the policies that workers must have, for every tenant."""
    if context.invoked_subcommand:
        return None
    async with Database(url).client() as rt:
        required = await rt.policies()
    if as_json:
        return out.json([{"name": name, "agents": agents} for name, agents in required.items()])
    if not required:
        return err.say("No policy is recorded. A worker records its own when it starts.")
    return out.columns([[name, ", ".join(agents)] for name, agents in required.items()], ["POLICY", "AGENTS"])


async def retire(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A name from `perdure policies`.")],
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only for this agent. By default for all.")
    ] = None,
    url: Url = None,
) -> None:
    """Let workers that lack a policy execute its agents' runs. One that starts with it records it again."""
    assert context.parent
    async with Database(url or context.parent.params["url"]).client() as rt:
        released = await rt.retire_policy(name, agent=agent)
    out.say(f"Workers no longer need the policy {name} for {', '.join(released)}.")
