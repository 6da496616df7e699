"""An order that stays open for a month, and undoes its steps, last first, if it cannot be completed.

    python examples/order_saga.py

A manual clock lets the month pass at once. No model is involved.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta

import perdure
from perdure import Context, ToolFailed, tool, workflow
from perdure.testing import ManualClock, settle


@dataclass
class Order:
    id: str
    cents: int
    country: str = "NL"


@tool(effect="idempotent")
async def reserve(order_id: str) -> None:
    print(f"{order_id}: reserve")


@tool(effect="idempotent")
async def release(order_id: str) -> None:
    print(f"{order_id}: release")


@tool
async def charge(order: Order) -> str:
    print(f"{order.id}: charge {order.cents}")
    return f"pay-{order.id}"


@tool
async def refund(order_id: str, payment: str) -> None:
    print(f"{order_id}: refund {payment}")


@tool
async def ship(order: Order) -> None:
    if order.country == "AQ":
        raise ValueError("no carrier goes there")
    print(f"{order.id}: ship")


@tool
async def pay_seller(order: Order) -> None:
    print(f"{order.id}: pay the seller")


async def compensate(undo: list[Callable[[], Awaitable[None]]]) -> None:
    for step in reversed(undo):
        await step()


@workflow
async def fulfil(ctx: Context, order: Order) -> str:
    undo: list[Callable[[], Awaitable[None]]] = []
    try:
        undo.append(lambda: ctx.call(release, order.id))  # first, as a cancel can stop `reserve` part-way
        await ctx.call(reserve, order.id)
        payment = await ctx.call(charge, order)
        undo.append(lambda: ctx.call(refund, order.id, payment))
        await ctx.call(ship, order)
        await ctx.receive("delivered", timeout=timedelta(days=14))
        try:
            reason = await ctx.receive("returned", str, timeout=timedelta(days=30))
        except TimeoutError:
            await ctx.call(pay_seller, order)
            undo.clear()
            return "completed"
        return f"returned: {reason}"
    except ToolFailed as failure:
        return f"failed: {failure.message}"
    except TimeoutError:
        return "lost in the post"
    finally:  # also after run.cancel()
        undoing = asyncio.create_task(compensate(undo))
        try:
            await asyncio.shield(undoing)
        finally:  # a cancel that comes only now must not leave it half done
            await undoing


AGENTS = (fulfil,)


async def a_month(rt: perdure.Runtime, clock: ManualClock) -> dict[str, str]:
    orders = [Order("kept", 1999), Order("returned", 4500), Order("lost", 700), Order("remote", 1200, "AQ")]
    runs = {order.id: await rt.start(fulfil, order, id=order.id) for order in orders}

    async def days_pass(days: int) -> None:
        await settle(rt)
        await clock.advance(timedelta(days=days))

    await days_pass(3)
    await runs["kept"].signal("delivered")
    await runs["returned"].signal("delivered")
    await days_pass(20)
    await runs["returned"].signal("returned", "too small")
    await days_pass(10)
    return {id: await run.result() for id, run in runs.items()}


async def main() -> None:
    clock = ManualClock()
    async with perdure.connect("memory://", agents=AGENTS, clock=clock) as rt:
        print(await a_month(rt, clock))


if __name__ == "__main__":
    asyncio.run(main())
