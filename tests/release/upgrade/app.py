"""An application that both releases run. As a script, it is a process of the first release.

python app.py URL RUN...

It brings the named runs to where they stop, says "ready", and then obeys the lines of its input.
"""

import asyncio
import json
import os
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import perdure
from perdure import Agent, Context, tool, workflow
from perdure.testing import FunctionModel, ManualClock

SETTINGS = {"poll": 0.05}
LONG_AGO = datetime(2025, 3, 1, tzinfo=UTC)
"""The old process's clock stands here, so its timers and schedules are due only for the new one."""


def bank():
    """The folder of the world outside the database."""
    return Path(os.environ["BANK"])


def ledger():
    """Each payment, with the id of the process that made it."""
    text = (bank() / "ledger").read_text()
    return [tuple(json.loads(line)) for line in text[: text.rfind("\n") + 1].splitlines()]


async def transfer(what: str) -> str:
    """Pay. The bank is slow to confirm two of the payments."""
    with (bank() / "ledger").open("a") as file:
        file.write(json.dumps([what, os.getpid()]) + "\n")
    while what == "doubt 1" or (what == "inside 1" and not (bank() / "confirmed").exists()):
        await asyncio.sleep(0.01)
    return f"paid {what}"


pay = tool(name="pay")(transfer)
pay_in_haste = tool(name="pay_in_haste", timeout=0.5)(transfer)
pay_if_approved = tool(name="pay_if_approved", approval=True)(transfer)


@workflow
async def order(ctx: Context, name: str) -> list[str]:
    """Two payments, and between them whatever the name says."""
    first = await ctx.call(pay_in_haste if name == "doubt" else pay, f"{name} 1")
    if name == "timer":
        await ctx.sleep(timedelta(days=7))
    elif name in ("signal", "child"):
        await ctx.receive("go")
    elif name == "parent":
        await ctx.call(order, "child")
    return [first, await ctx.call(pay_if_approved if name == "approval" else pay, f"{name} 2")]


chat = Agent("chat", model=FunctionModel(lambda messages: "+".join(each.text for each in messages)))
AGENTS = [order, chat]


async def comes_to_rest(rt, name):
    """Until the run is where the upgrade is to find it."""
    while True:
        status = (await (await rt.get(name)).state()).status
        last_payment = {"parent": "child 1"}.get(name, f"{name} 1")
        is_busy = {each.id for each in await rt.runs(status="running")} - {"inside"}
        has_stopped = name == "inside" or status in ("waiting", "blocked")
        if has_stopped and not is_busy and last_payment in dict(ledger()):
            return
        await asyncio.sleep(0.02)


async def prepare(rt, name):
    if name == "history":
        await rt.run(chat, "one", thread="history")
    elif name == "schedule":
        await rt.schedule("yearly", order, "schedule", cron="0 0 1 6 *")
    elif name == "queued":
        await rt.start(order, name, id=name, thread="signal")  # behind a run that waits
    else:
        await rt.start(order, name, id=name, thread=name)
        await comes_to_rest(rt, name)


async def obey(rt, command):
    if command == "start":
        await rt.start(order, "late")
    elif command == "approve":
        [request] = await rt.requests(run_id="approval")
        await rt.approve(request.id)
    elif command == "enqueue":
        import psycopg

        with psycopg.connect(sys.argv[1]) as connection:
            perdure.enqueue(connection, chat, "late", id="enqueued")
    elif command == "signal":
        await (await rt.get("signal")).signal("go", None)
    elif command == "cancel":
        await (await rt.get("queued")).cancel(force=True)
    elif command == "delete":
        await rt.delete(chat, "history")
    elif command == "schedule":
        await rt.schedule("late", order, "late", cron="0 0 1 6 *")
    elif command == "connect":
        async with perdure.connect(sys.argv[1], worker=False):
            pass


async def main(url, *names):
    async with perdure.connect(url, agents=AGENTS, clock=ManualClock(LONG_AGO), settings=SETTINGS) as rt:
        for name in names:
            await prepare(rt, name)
        print("ready", perdure.__file__, flush=True)
        while command := (await asyncio.to_thread(sys.stdin.readline)).strip():
            try:
                await obey(rt, command)
                print("done", flush=True)
            except Exception as error:
                print(repr(error), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
