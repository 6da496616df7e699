"""`perdure mcp`."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated, Any

import typer

from perdure import serving
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.infrastructure.serving_factory import App, need
from perdure.kernel.core.identity import DEFAULT_TENANT, Caller, Trust
from perdure.serving.cli import terminal
from perdure.serving.cli.database import Database
from perdure.serving.cli.importing import FORMS
from perdure.serving.cli.loading import load_all, offered_names
from perdure.serving.cli.options import Concurrency, Tenant, Url
from perdure.serving.cli.terminal import err


def mcp(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="AGENT", help=f"{FORMS}. By default all that are declared.")
    ] = None,
    caller: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whom the client stands for. By default, mcp.")
    ] = None,
    trust: Annotated[Trust, typer.Option(help="Which agents and tools the client may use.")] = Trust.USER,
    role: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A role of the caller's. May be repeated."),
    ] = None,
    trust_forms: Annotated[
        bool,
        typer.Option(
            "--trust-forms",
            help="Put approvals and questions to the client. Only for one whose forms a person fills in.",
        ),
    ] = False,
    worker: Annotated[bool, typer.Option(help="Whether this process also executes runs.")] = True,
    concurrency: Concurrency = None,
    tenant: Tenant = DEFAULT_TENANT,
    url: Url = None,
) -> Coroutine[Any, Any, None]:
    """Serve these agents as MCP tools on standard input and output, and execute their runs.

    An MCP client starts this command. When the client leaves, effects in flight finish, and unfinished runs
    wait for the next worker.
    """
    need("mcp", "Serving over MCP")
    from perdure.serving.mcp import stdio

    identity = serving.Identity(tenant, Caller("mcp" if caller is None else caller, trust, role or ()))
    database = Database(url)
    if not worker:
        database.check_durable()
    pipes = stdio.take_pipes()  # first, as importing the agents' file may print
    app = load_all(names)
    terminal.stamp_log()
    speak = partial(stdio.serve, pipes=pipes, trusts_forms=trust_forms)
    return _serve(
        database, app, offered_names(names), identity, speak, worker=worker, concurrency=concurrency
    )


async def _serve(
    database: Database,
    app: App,
    offered: set[str],
    identity: "serving.Identity",
    speak: Callable[["serving.Session"], Coroutine[Any, Any, None]],
    **options: Any,
) -> None:
    from perdure.serving.gateway.session import offered_agents
    from perdure.serving.mcp.server import TRANSPORT

    async with database.worker(app, **options) as rt:
        session = serving.Gateway(rt, agents=offered).session(identity, TRANSPORT)
        with SignalReceiver() as signals:
            served = offered_agents(session)
            err.say(
                f"Serving {', '.join(sorted(served)) or 'nothing'} over MCP on standard input and output."
            )
            if withheld := sorted(offered - served.keys()):
                err.say(f"The client has too little trust for {', '.join(withheld)}. --trust gives it more.")
            was_signalled = await signals.interruptible(speak(session))
            # A client closes the pipe and soon sends SIGTERM as well, which must not cut an effect short.
            draining = RuntimeInternals(rt).drain()
            await (signals.interruptible(draining) if was_signalled else draining)
