"""Workflows for the commands to run."""

import asyncio
from dataclasses import dataclass

from perdure import RunFailed, workflow


@dataclass
class Order:
    item: str
    count: int


def stamp(text: str) -> str:
    return f"<{text}>"


@workflow
async def clerk(ctx, question: str) -> str:
    await ctx.call(stamp, question)
    return await ctx.call(stamp, await ctx.ask(question))


@workflow
async def office(ctx) -> list:
    ctx.now()
    return [await ctx.call(clerk, "Code?"), await ctx.ask("How many?", int)]


@workflow
async def pair(ctx) -> list:
    return await asyncio.gather(ctx.call(clerk, "One?"), ctx.call(clerk, "Two?"))


@workflow
async def total(ctx, order: Order) -> int:
    if order.count == 1:
        raise ValueError("Too few.")
    return order.count * 2


@workflow
async def crowd(ctx, size: int) -> int:
    calls = [ctx.call(total, Order("pen", count)) for count in range(size)]
    return sum(isinstance(each, RunFailed) for each in await asyncio.gather(*calls, return_exceptions=True))


@workflow
async def monitor(ctx, left: int) -> str:
    return ctx.restart(left - 1) if left else "done"


@workflow
async def listener(ctx) -> list:
    return [await ctx.receive("news") for _ in range(3)]
