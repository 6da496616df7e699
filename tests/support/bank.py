"""A worker process for crash tests. It notes each point that it passes, and can be made to stop at one."""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import perdure
from perdure import Agent, Context, NotExecuted, ToolContext, tool, workflow
from perdure.testing import FunctionModel, call

FOLDER = Path(os.environ.get("BANK", "."))


def note(point, run):
    with (FOLDER / "notes").open("a") as notes:
        notes.write(json.dumps([point, run, os.getpid()]) + "\n")


def trapped(point, run):
    """Each trap springs once."""
    try:
        (FOLDER / f"trap-{point}-{run}").unlink()
    except FileNotFoundError:
        return False
    note("stopped", run)
    return True


async def passing(point, run):
    if trapped(point, run):
        while not (FOLDER / "release").exists():
            await asyncio.sleep(0.01)


def freezing(point, run):
    """Stops the event loop too, so that nothing is written behind."""
    if trapped(point, run):
        while not (FOLDER / "release").exists():
            time.sleep(0.01)


async def think(messages):
    run, step = messages[0].text, len(messages) // 2 + 1
    freezing(f"uncommitted{step}", run)
    note(f"model{step}", run)
    await passing(f"model{step}", run)
    return call("pay", run=run) if step == 1 else f"Result: {messages[-1].text}"


async def pay(ctx: ToolContext, run: str) -> str:
    await passing("entered", run)
    note("paid", run)
    note(f"key {ctx.idempotency_key}", run)
    if run.startswith("poison"):
        os._exit(1)
    await passing("paid", run)
    return "paid"


async def at_the_gate(run):
    await passing("gate", run)
    return False


def look_up(ctx, run):
    note("looked", run)
    if ["paid", run] not in [json.loads(line)[:2] for line in (FOLDER / "notes").read_text().splitlines()]:
        raise NotExecuted
    return "paid"


def teller(name, approval=at_the_gate, **options):
    return Agent(name, model=FunctionModel(think), tools=[tool(approval=approval, **options)(pay)])


@workflow
async def payroll(ctx: Context, names: list[str]) -> list[str]:
    two = asyncio.Semaphore(2)

    async def pay_one(name):
        async with two:
            return await ctx.call("reconciled", name)

    return await asyncio.gather(*map(pay_one, names))


AGENTS = [
    payroll,
    teller("read", effect="read"),
    teller("idempotent", effect="idempotent"),
    teller("once"),
    teller("reconciled", reconcile=look_up, quiet=0),
    teller("approved", approval=True),
]


async def main(options):
    async with perdure.connect(agents=AGENTS, **options) as rt:
        asyncio.get_running_loop().call_soon(note, "ready", "")
        await rt.serve()


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
