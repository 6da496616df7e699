"""What a user's type checker makes of the public API."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Under --strict an ignore that is not needed is an error, so each one asserts a report.
PROGRAM = """
from dataclasses import dataclass
from typing import Any, assert_type

from perdure import Agent, Budget, Child, Context, Run, Runtime, ToolContext, Workflow, tool, workflow

@dataclass
class Order:
    cents: int

@tool
async def charge(order: Order, note: str = "") -> int: return 1

@tool(effect="read")
def find(id: str) -> Order: return Order(1)

@tool
async def refund(ctx: ToolContext[None], cents: int) -> bool: return True

@tool(effect="idempotent")
def release(ctx: ToolContext[None], id: str) -> float: return 1

async def plain(number: int) -> bytes: return b""

talker = Agent("talker", model="a:b")
clerk = Agent("clerk", model="a:b", output=Order)
packer = Agent("packer", model="a:b", input=Order | str, output=int)

@tool
def scan(ctx: ToolContext[None]) -> None:
    ctx.progress("Half", 0.5)
    ctx.progress(0.5)  # type: ignore

@workflow
async def bare(ctx: Context) -> int: return 1

@workflow(budget=Budget(cost=1))
async def pay(ctx: Context, order: Order) -> list[str]: return []

assert_type(bare, Workflow[int])
assert_type(pay, Workflow[list[str]])

async def right(ctx: Context, rt: Runtime) -> None:
    assert_type(await ctx.call(charge, Order(1), note="x"), int)
    assert_type(await ctx.call(find, id="a"), Order)
    assert_type(await ctx.call(refund, 5), bool)
    assert_type(await ctx.call(release, "a"), float)
    assert_type(await ctx.call(plain, 1), bytes)
    assert_type(await ctx.step("key").call(plain, 1), bytes)
    assert_type(await ctx.call(talker, "hi"), str)
    assert_type(await ctx.call(clerk, "hi", thread="t"), Order)
    assert_type(await ctx.call(pay, Order(1)), list[str])
    assert_type(await ctx.call("elsewhere", 1), Any)

    child = await ctx.start(clerk, "hi")
    assert_type(child, Child[Order])
    assert_type(await child.result(), Order)
    assert_type(await ctx.start(bare, detach=True), Child[int])

    assert_type(await ctx.receive("name"), Any)
    assert_type(await ctx.receive("name", Order, timeout=1), Order)
    assert_type(await ctx.receive("name", list[int]), list[int])
    assert_type(await ctx.ask("Why?"), str)
    assert_type(await ctx.ask("Sure?", bool, to="boss"), bool)

    assert_type(await rt.run(talker, "hi"), str)
    assert_type(await rt.run(clerk, "hi"), Order)
    assert_type(await rt.run(pay, Order(1)), list[str])
    assert_type(await rt.run(talker, {"cents": 1}), str)
    assert_type(await rt.run(packer, Order(1)), int)
    assert_type(await ctx.call(packer, Order(1)), int)
    assert_type(await rt.start(clerk, Order(1)), Run[Order])
    assert_type(await rt.start(bare), Run[int])

async def wrong(ctx: Context, rt: Runtime) -> None:
    await ctx.call(charge, "an order")  # type: ignore
    await ctx.call(charge)  # type: ignore
    await ctx.call(charge, Order(1), memo="x")  # type: ignore
    await ctx.call(find, 1)  # type: ignore
    await ctx.call(refund, "5")  # type: ignore
    await ctx.call(refund)  # type: ignore
    await ctx.call(release, "a", "b")  # type: ignore
    await ctx.call(plain, number="1")  # type: ignore
    await ctx.call(clerk, "hi", tread="t")  # type: ignore
    await ctx.start(charge)  # type: ignore
    await rt.run(clerk, "hi", budget=5)  # type: ignore
    Agent("odd", model="a:b", input=Order(1))  # type: ignore

@workflow  # type: ignore
def not_async(ctx: Context) -> int: return 1
"""


@pytest.mark.slow
def test_results_have_their_types_and_wrong_arguments_are_reported(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # With the project's own options, mypy reuses the cache of the check that `scripts/test --all` has made.
    command = [sys.executable, "-m", "mypy", "--strict", program, "examples"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
