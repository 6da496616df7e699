"""`perdure serve`."""

import asyncio
import ipaddress
import os
import secrets
import socket
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Annotated, Any

import typer

from perdure import serving
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.infrastructure.serving_factory import App
from perdure.kernel.core.errors import ConfigError
from perdure.serving.cli import terminal
from perdure.serving.cli.database import Database
from perdure.serving.cli.loading import load_all, offered_names
from perdure.serving.cli.options import AgentNames, Concurrency, Url
from perdure.serving.cli.terminal import err

SHORTEST_TOKEN = 16
"""The fewest characters of a token on a public address. Even in hex that is 64 bits, too many to guess."""


def serve(
    names: AgentNames = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="With 0, any that is free.")
    ] = 8000,
    origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Another origin whose pages may call it.")
    ] = None,
    signal: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A signal that users may send to their runs. By default none."),
    ] = None,
    worker: Annotated[bool, typer.Option(help="Whether this process also executes runs.")] = True,
    concurrency: Concurrency = None,
    url: Url = None,
) -> Coroutine[Any, Any, None]:
    """Serve these agents over HTTP and WebSocket, and execute their runs.

    PERDURE_TOKEN sets a token for the default tenant's owner. SIGTERM or Ctrl-C lets effects in flight
    finish and hands the runs back. A second one stops at once.
    """
    server = serving._load("http.server")
    database = Database(url)
    if not worker:
        database.check_durable()
    app = load_all(names)
    terminal.stamp_log()
    server.allow_many_files()
    return _serve(
        database,
        app,
        server.bound(host, port),
        offered_names(names),
        origin or [],
        signal or [],
        worker=worker,
        concurrency=concurrency,
    )


def _owner_token(listener: socket.socket) -> str:
    token = os.environ.get("PERDURE_TOKEN", "").strip()
    if 0 < len(token) < SHORTEST_TOKEN and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        raise ConfigError(f"PERDURE_TOKEN could be guessed. Give it at least {SHORTEST_TOKEN} characters.")
    return token


async def _serve(
    database: Database,
    app: App,
    listener: socket.socket,
    offered: set[str],
    origins: list[str],
    signals: list[str],
    **options: Any,
) -> None:
    from perdure.serving.declared.channels import declared_channels
    from perdure.serving.gateway.tokens import Tokens
    from perdure.serving.http.server import listening

    agents = list(app.agents)
    token = _owner_token(listener)
    channels = declared_channels([agent.name for agent in agents])
    async with database.worker(app, **options) as rt, AsyncExitStack() as stack:
        has_token = bool(token or await Tokens(rt).list())
        # Output that is no terminal is kept as a log, whose readers must not become owners.
        temporary = secrets.token_urlsafe(32) if err.is_terminal and not has_token else ""
        gateway = serving.Gateway(
            rt,
            owner_token=token or temporary,
            # Whoever reads this terminal holds the database, and with it every tenant.
            owner_all_tenants=bool(temporary),
            agents=offered,
            signals=signals,
        )
        web_app = serving.create_app(gateway, origins=origins, channels=channels)
        url = await stack.enter_async_context(listening(web_app, listener))

        async def drain() -> None:
            gateway.close()
            await asyncio.gather(stack.aclose(), RuntimeInternals(rt).drain())

        names = dict.fromkeys(agent.name for agent in agents)
        with SignalReceiver() as receiver:  # first, as whoever reads the next line may signal at once
            err.say(f"Serving {', '.join(names)} at {url}. Ctrl-C stops.")
            if temporary:
                link = f"{url}/#token={temporary}"
                err.say(f"No token is issued. This signs the owner in until it stops: {link}")
            elif not has_token:
                err.say("No token is issued. Set PERDURE_TOKEN, or get one from `perdure token issue`.")
            await receiver.drain_on_signal(drain)
    err.say("Stopped.")
