"""`perdure demo`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.infrastructure.serving_factory import connect
from perdure.serving.cli.database import Database
from perdure.serving.cli.demo.ledger import Ledger
from perdure.serving.cli.demo.process import worker_process
from perdure.serving.cli.demo.story import Story
from perdure.serving.cli.exits import Exit


async def demo(
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="A real model, in place of the scripted one.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="A database to keep the run in. By default a temporary one."
        ),
    ] = None,
) -> Exit:
    """Kill a worker in the middle of a refund, and see one refund."""
    if url is not None:
        Database(url).check_durable()
    with SignalReceiver() as signals:
        signal = await signals.interruptible(_run_demo(model, url))
    return Exit.of_signal(signal) if signal else Exit.OK


async def _run_demo(model: str | None, url: str | None) -> None:
    with TemporaryDirectory(prefix="perdure-demo-") as folder:
        url = f"sqlite:///{Path(folder, 'runs.db')}" if url is None else url
        async with worker_process() as first, worker_process() as second, connect(url, worker=False) as rt:
            await Story(rt, url, model, Ledger(str(Path(folder, "ledger.db")))).tell(first, second)
