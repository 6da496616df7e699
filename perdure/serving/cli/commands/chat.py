"""`perdure chat`."""

import asyncio
import secrets
from typing import Annotated

import typer

from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.infrastructure.serving_factory import App
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli import keyboard, terminal
from perdure.serving.cli.agent_selection import app_of, select_agent
from perdure.serving.cli.chat.thread_client import LocalThread, ThreadClient
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.importing import FORMS
from perdure.serving.cli.loading import declared_names, default_name
from perdure.serving.cli.options import Tenant, Url
from perdure.serving.cli.terminal import err, out, styled


def chat(
    name: Annotated[
        str | None, typer.Argument(metavar="AGENT", help=f"{FORMS}. With --gateway, the agent's name.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="Talk to this model, in place of AGENT.")
    ] = None,
    thread: Annotated[
        str | None, typer.Option(metavar="NAME", help="The conversation to pick up. By default a new one.")
    ] = None,
    gateway: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Talk through this gateway, with the token in PERDURE_TOKEN."),
    ] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
) -> Exit:
    """Talk to an agent, here or behind a gateway.

    Ctrl-C cancels the run, and Ctrl-D ends the chat.
    """
    if name is None and model is None and gateway is None and declared_names():
        name = default_name()
    if (name is None) == (model is None):
        raise InvalidInput("Name one agent or one model, as in: perdure chat app.py")
    if gateway is not None and (model is not None or url is not None or tenant != DEFAULT_TENANT):
        raise InvalidInput("A gateway has its own models and database, and its token names the tenant.")
    if not (keyboard.present() and out.is_terminal):
        instead = command("run", "AGENT", "PROMPT", thread="NAME", tenant=tenant)
        raise InvalidInput(f"A chat needs a terminal. In a script, use: {instead}")
    thread = f"chat-{secrets.token_hex(4)}" if thread is None else thread
    if gateway is not None:
        return asyncio.run(_remote(gateway, name or "", thread))
    agent = select_agent(name, model or "")
    database = Database(url, tenant)
    again = database.command("chat", name, model=model, thread=thread) if database.durable else None
    terminal.hide_logged_requests()
    return asyncio.run(_local(database, app_of(agent, name), agent.name, thread, again))


async def _local(database: Database, app: App, agent: str, thread: str, again: str | None) -> Exit:
    team = [each.name for each in app.agents]
    async with database.worker(app, worker="own") as rt:
        await RuntimeInternals(rt).check_executable(agent)
        return await _converse(LocalThread(rt, team, agent, thread), agent, thread, again)


async def _remote(gateway: str, agent: str, thread: str) -> Exit:
    from perdure.serving.cli.chat.remote import connect_gateway

    again = command("chat", agent, gateway=gateway, thread=thread, tenant=None)  # the token names the tenant
    async with connect_gateway(gateway, agent, thread) as client:
        return await _converse(client, agent, thread, again)


async def _converse(client: ThreadClient, agent: str, thread: str, again: str | None) -> Exit:
    # prompt_toolkit and the Markdown parser would slow the start of every other command.
    from perdure.serving.cli.chat.conversation import Conversation

    keys = "Ctrl-C cancels a run, Ctrl-D quits, /help lists commands."
    with SignalReceiver() as signals:
        err.say(styled(agent, "bold"), styled(f" on thread {thread}. {keys}", "dim"))
        code = await Conversation(client, signals).run()
        if again:
            err.say("To pick this conversation up again:\n  ", styled(again, "cyan"))
    return code
