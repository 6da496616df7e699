"""A monitor that never ends. It probes a service every five minutes, and pages when its health changes.

    python examples/monitor.py

A manual clock lets an hour pass at once. The model is scripted, unless MODEL names a real one.
"""

import asyncio
import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NoReturn

import perdure
from perdure import Agent, Context, RunFailed, tool, workflow
from perdure.testing import FunctionModel, ManualClock, settle

MODEL = os.environ.get("MODEL")
EVERY = timedelta(minutes=5)
START = datetime(2030, 1, 1, 9, tzinfo=UTC)


@dataclass
class Watch:
    """All that one round passes to the next."""

    service: str
    healthy: bool = True


@tool(effect="read")
async def probe(service: str, at: datetime) -> bool:
    healthy = not 20 <= at.minute < 35  # a stand-in for an HTTP request
    print(f"probe: {service} at {at:%H:%M}")
    return healthy


@tool
async def page(text: str) -> None:
    print(f"page: {text}")


reporter = Agent(
    "reporter",
    model=MODEL or FunctionModel(lambda messages: f"Heads up: {messages[-1].text}"),
    instructions="Turn this into one line for the engineer on call.",
)


@workflow
async def monitor(ctx: Context, watch: Watch) -> NoReturn:
    now = ctx.now()
    healthy = await ctx.call(probe, watch.service, now)
    if healthy != watch.healthy:
        news = f"{watch.service} is {'up' if healthy else 'down'} at {now:%H:%M}."
        try:
            text = await ctx.call(reporter, news)
        except RunFailed:  # the page must go out even if the model's provider is down too
            text = news
        await ctx.call(page, text)
    await ctx.sleep(now + EVERY)
    # Unlike `while True`, this leaves no earlier rounds to replay.
    ctx.restart(Watch(watch.service, healthy))


AGENTS = (monitor, reporter)


async def an_hour(rt: perdure.Runtime, clock: ManualClock) -> perdure.RunState:
    run = await rt.start(monitor, Watch("shop"), id="watch-shop")  # the id keeps it to one monitor
    await settle(rt)
    for _ in range(12):
        await clock.advance(EVERY)
        await settle(rt)
    return await run.state()


async def main() -> None:
    clock = ManualClock(START)
    async with perdure.connect("memory://", agents=AGENTS, clock=clock) as rt:
        state = await an_hour(rt, clock)
        print(f"It is still {state.status} for {state.reason}")


if __name__ == "__main__":
    asyncio.run(main())
