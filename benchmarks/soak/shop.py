"""A worker process, and the agents that it runs. Each order is looked up, paid and mailed."""

import asyncio
import logging
import sys
import uuid
from pathlib import Path

import perdure
from benchmarks.soak.ledger import Ledger
from perdure import Agent, Context, ToolContext, tool, workflow
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel

LEASE = 2
"""A quarter of the default, so that more takeovers fit in a run of the soak."""
LATENCY = 0.05
"""Of a model call, and on each side of a tool's write, so that faults land inside them."""


@tool(effect="read")
async def look_up(order: int) -> str:
    return f"Order {order} is due."


@tool(approval=lambda order: order % 10 == 1)
async def pay(ctx: ToolContext[Ledger], order: int) -> str:
    await asyncio.sleep(LATENCY)
    ctx.deps.write("pay", order, receipt := uuid.uuid4().hex)
    await asyncio.sleep(LATENCY)
    return receipt


@tool(effect="idempotent")
async def mail(ctx: ToolContext[Ledger], order: int) -> None:
    ctx.deps.write("mail", order, ctx.idempotency_key)
    await asyncio.sleep(LATENCY)


@tool(effect="read")
async def screen(order: int) -> str:
    return f"Order {order} is sound."


@workflow(name="later")
async def old_later(ctx: Context, order: str) -> str:
    await ctx.call(look_up, int(order))
    await ctx.sleep(0.5)
    return str(await ctx.call("clerk", order))


@workflow(name="later")
async def new_later(ctx: Context, order: str) -> str:
    """It can go on with the old build's runs, but its own diverge on the old build."""
    await ctx.call(screen if ctx.patched("screening") else look_up, int(order))
    await ctx.sleep(0.5)
    return str(await ctx.call("clerk", order))


BUILDS = {"old": old_later, "new": new_later}


def agent_for(order: int) -> str:
    return "later" if order % 10 == 2 else "clerk"


async def work(url: str, redis: str, provider: str, ledger: str, build: str) -> None:
    model = OpenAICompatibleModel("clerk", base_url=provider, api_key="")
    agents = [Agent("clerk", model=model, tools=[look_up, pay, mail]), BUILDS[build]]
    deps = Ledger(Path(ledger))
    async with perdure.connect(url, redis=redis, agents=agents, lease=LEASE, deps=deps) as rt:
        print("ready", flush=True)
        await rt.serve()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s")
    logging.getLogger("perdure").setLevel(logging.INFO)  # at which it says that a run has diverged
    asyncio.run(work(*sys.argv[1:]))
