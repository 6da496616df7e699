"""A worker process, and the agents that it runs. Each order is looked up, paid and mailed."""

import asyncio
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

import perdure
from benchmarks.soak.ledger import Ledger
from perdure import Agent, ChatMessage, Context, ToolContext, tool, workflow
from perdure.testing import FunctionModel, call
from perdure.testing.models import Reply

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


async def reply(messages: Sequence[ChatMessage]) -> Reply:
    await asyncio.sleep(LATENCY)
    results = [message.text for message in messages if message.role == "tool"]
    order = int(messages[0].text)
    return results[1] if results else [call(name, order=order) for name in ("look_up", "pay", "mail")]


clerk = Agent("clerk", model=FunctionModel(reply), tools=[look_up, pay, mail])


@workflow
async def later(ctx: Context, order: str) -> str:
    await ctx.sleep(0.5)
    return await ctx.call(clerk, order)


def agent_for(order: int) -> str:
    return "later" if order % 10 == 2 else "clerk"


async def work(url: str, redis: str, ledger: str) -> None:
    deps = Ledger(Path(ledger))
    async with perdure.connect(url, redis=redis, agents=[clerk, later], lease=LEASE, deps=deps) as rt:
        print("ready", flush=True)
        await rt.serve()


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
