"""Agents that are called over A2A. Each effect is a line of the file `ledger`, in the current folder."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

import perdure
from perdure import Approval, Context, File, NotExecuted, tool, workflow


class Order(BaseModel):
    item: str
    count: int


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def find_payment(ctx, item):
    if f"paid {item}" not in ledger():
        raise NotExecuted
    return "paid"


@tool(reconcile=find_payment, quiet=0)
async def pay(item: str) -> str:
    """While the file `hang` is there, it does not return."""
    with open("ledger", "a") as file:
        file.write(f"paid {item}\n")
    while Path("hang").exists():
        await asyncio.sleep(0.02)
    return "paid"


@tool(approval=Approval(to="alice"))
def release(item: str) -> str:
    return "released"


@workflow
async def shipper(ctx: Context, item: str) -> str:
    """Ships an item."""
    await ctx.call(pay, item)
    city = await ctx.ask("To which city?", to=ctx.caller.id)
    return f"{item} goes to {city}"


@workflow
async def surveyor(ctx: Context, _: str) -> list:
    first = await ctx.ask("How many?", int, to=ctx.caller.id)
    second = await ctx.ask("And how many more?", int, to=ctx.caller.id)
    return [first, second]


@workflow
async def guard(ctx: Context, item: str) -> str:
    return await ctx.call(release, item)


@workflow
async def manager(ctx: Context, item: str) -> bool:
    return await ctx.ask(f"May {item} go?", bool, to="role:manager")


@workflow
async def counter(ctx: Context, order: Order) -> Order:
    return order


@workflow
async def copier(ctx: Context, file: File) -> File:
    return file


@workflow
async def breaker(ctx: Context, item: str) -> None:
    await ctx.call(pay, item)
    raise perdure.Stopped("The s3cr3t van broke down.")


AGENTS = [shipper, surveyor, guard, manager, counter, copier, breaker]
