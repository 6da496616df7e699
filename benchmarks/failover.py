"""What becomes of a run when its worker gets `kill -9` inside a tool, and another worker is alive."""

import asyncio
import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import processes, workload
from benchmarks.sample import DATABASE, Figures, launch

START_SECONDS = 60
RESTART_SECONDS = 8


async def work(database: str, target: str, prompt: str | None) -> None:
    async with launch(target, workload.Case(runs=1, steps=1), database) as run:
        workload.note("ready")
        if prompt is not None:
            await run("victim", prompt)
        await asyncio.Event().wait()


def _lines(journal: Path, *events: str, count: int = 1, within: float = 0) -> list[list[str]]:
    """The journal's lines of those events, once there are `count` or the time is up."""
    deadline = time.monotonic() + within
    while True:
        found = [line for line in map(str.split, journal.read_text().splitlines()) if line[0] in events]
        if len(found) >= count or time.monotonic() >= deadline:
            return found
        time.sleep(0.05)


def trial(target: str, database: str, watch: float) -> Figures | None:
    with ExitStack() as stack:
        journal, workers = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name), {}

        def start(prompt: str | None) -> bool:
            command = processes.command("failover.work", target=target, prompt=prompt)
            worker = processes.start(target, *command, BENCHMARK_JOURNAL=str(journal), **{DATABASE: database})
            workers[worker.pid] = stack.enter_context(worker)
            stack.callback(worker.kill)
            return len(_lines(journal, "ready", count=len(workers), within=START_SECONDS)) == len(workers)

        if not (start(None) and start("1") and (inside := _lines(journal, "effect", within=START_SECONDS))):
            return None
        time.sleep(random.uniform(0, 2))  # anywhere between two heartbeats
        workers[int(inside[0][1])].kill()  # with a queue, either worker may have the run
        killed, outcome = time.time(), {"watched": watch}
        if after := _lines(journal, "effect", "doubt", count=2, within=watch)[1:]:
            outcome["seconds"] = float(after[0][2]) - killed
        elif start("" if target.startswith("langgraph") else None):  # LangGraph must be told to resume
            outcome["restarted"] = (
                len(_lines(journal, "effect", "doubt", count=2, within=RESTART_SECONDS)) > 1
            )
        return outcome | {"effects": len(_lines(journal, "effect", count=2, within=1))}
