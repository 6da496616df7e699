"""`perdure worker`."""

from collections.abc import Coroutine
from typing import Annotated, Any

import typer

from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.infrastructure.serving_factory import App
from perdure.serving.cli import terminal
from perdure.serving.cli.database import Database
from perdure.serving.cli.loading import load_all
from perdure.serving.cli.options import AgentNames, Concurrency, Url
from perdure.serving.cli.terminal import err


def worker(
    names: AgentNames = None,
    concurrency: Concurrency = None,
    lease: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long it keeps its runs if it goes silent.")
    ] = None,
    url: Url = None,
) -> Coroutine[Any, Any, None]:
    """Execute the runs of these agents, for every tenant.

    SIGTERM or Ctrl-C lets effects in flight finish and hands the runs back. A second one stops at once.
    """
    database = Database(url)
    database.check_durable()
    app = load_all(names)
    terminal.stamp_log()
    return _serve(database, app, concurrency=concurrency, lease=lease)


async def _serve(database: Database, app: App, **options: Any) -> None:
    async with database.worker(app, **options) as rt:
        names = dict.fromkeys(agent.name for agent in app.agents)
        with SignalReceiver() as signals:  # first, as whoever reads the next line may signal at once
            err.say(f"Working on runs of {', '.join(names)} in {database.name}. Ctrl-C stops.")
            await signals.drain_on_signal(RuntimeInternals(rt).drain)
    err.say("Stopped.")
