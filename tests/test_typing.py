"""What a user's type checker makes of the public API."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import npm

ROOT = Path(__file__).parents[1]

PYRIGHT = "1.1.414"

# Both checkers are told that an ignore which is not needed is an error, so each one asserts a report.
PROGRAM = """
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_type

import agents
import langchain_core.tools
import pydantic_ai

import perdure
from perdure import Agent, Budget, Child, Context, Run, Runtime, ToolContext, Workflow, tool, workflow
from perdure.capabilities import MCP
from perdure.kernel import AgentProtocol
from perdure.testing import crash_test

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

@tool(effect="transaction")
async def credit(ctx: ToolContext, cents: int, *, note: str = "") -> list[int]: return []

@tool
async def loose(data: dict[str, Any]) -> dict[str, Any]: return data

async def plain(number: int) -> bytes: return b""

def plain_sync(number: int) -> Order | None: return None

def plain_with_context(ctx: ToolContext[Order], number: int) -> str: return ""

class Bank:
    shared = find

    @tool
    async def send(self, cents: int) -> bool: return True

    @tool(effect="read")
    def balance(self, ctx: ToolContext, account: str) -> int: return 1

    async def undecorated(self, cents: int) -> float: return 1

    async def __call__(self, cents: int) -> Order: return Order(1)

bank = Bank()
renamed = tool(plain, name="renamed", effect="read")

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

@workflow
async def count(ctx: Context, limit: int = 3) -> str: return ""

@workflow(name="either")
async def either(ctx: Context, given: Order | list[int]) -> None: ...

assert_type(bare, Workflow[int, None])
assert_type(pay, Workflow[list[str], Order])
assert_type(count, Workflow[str, int | None])
any_input: Workflow[list[str]] = pay
app = perdure.App(agents=[bare, pay, count, talker])

async def right(ctx: Context, rt: Runtime, server: MCP, some_agent: AgentProtocol[int]) -> None:
    assert_type(await ctx.call(charge, Order(1), note="x"), int)
    assert_type(await ctx.call(find, id="a"), Order)
    assert_type(await ctx.call(refund, 5), bool)
    assert_type(await ctx.call(release, "a"), float)
    assert_type(await ctx.call(plain, 1), bytes)
    assert_type(await ctx.call(credit, 1, note="x"), list[int])
    assert_type(await ctx.call(plain_sync, 1), Order | None)
    assert_type(await ctx.call(plain_with_context, 1), str)
    assert_type(await ctx.call(renamed, 1), bytes)
    assert_type(await ctx.call(bank.send, 1), bool)
    assert_type(await ctx.call(bank.balance, "a"), int)
    assert_type(await ctx.call(bank.shared, "a"), Order)
    assert_type(await ctx.call(bank.undecorated, 1), float)
    assert_type(await ctx.call(bank, 1), Order)
    assert_type(await ctx.call(partial(plain, 1)), bytes)
    assert_type(await ctx.call(tool(partial(find, id="a"))), Order)
    await ctx.call(server.tools[0], city="Oslo")
    assert_type(await ctx.call(loose, {}), dict[str, Any])
    assert_type(await ctx.step("key").call(plain, 1), bytes)
    assert_type(await ctx.call(some_agent, "anything"), int)
    assert_type(await ctx.call(bare), int)
    assert_type(await ctx.call(count), str)
    assert_type(await ctx.call(count, 1, thread="t"), str)
    assert_type(await ctx.call(either, [1]), None)
    assert_type(await ctx.call(pay, input=Order(1)), list[str])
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
    assert_type(await rt.run(talker), str)
    assert_type(await rt.run(bare, None), int)
    assert_type(await rt.run(either, []), None)
    assert_type(await rt.run("pay", {"cents": 1}), Any)
    await rt.schedule("daily", pay, Order(1), cron="0 9 * * *", tz="UTC", priority=1)
    await rt.schedule("daily", bare, cron="0 9 * * *")

    assert_type(await perdure.connect(agents=[pay]), Runtime)
    assert_type(await app.connect(), Runtime)
    async with perdure.connect() as opened:
        assert_type(opened, Runtime)

of_langchain = tool(langchain_core.tools.tool(plain_sync), effect="read")
of_openai = tool(agents.function_tool(plain_sync), approval=True)
of_pydantic_ai = tool(pydantic_ai.Tool(plain_sync))
described = tool(plain, schema={"type": "object"}, description="Gives bytes.")
guest = perdure.durable(pydantic_ai.Agent("test"), name="guest", effects={"look_up": "read"})
Agent("host", model="a:b", tools=[guest, pydantic_ai.Tool(plain_sync), agents.function_tool(plain)])

async def foreign(ctx: Context, rt: Runtime) -> None:
    assert_type(await ctx.call(of_langchain, number=1), Any)
    assert_type(await ctx.call(of_openai, number=1), Any)
    assert_type(await ctx.call(of_pydantic_ai, number=1), Any)
    assert_type(await ctx.call(described, number=1), bytes)
    assert_type(await ctx.call(guest, "hi", thread="t"), Any)
    assert_type(await rt.start(guest, "hi"), Run[Any])
    assert_type(guest.tool_context().idempotency_key, str)

    perdure.durable(pydantic_ai.Agent("test"), effects=["look_up"])  # type: ignore
    tool(pydantic_ai.Tool(plain_sync), efect="read")  # type: ignore

def blocking(db: object) -> None:
    assert_type(perdure.run(pay, Order(1), "memory://"), list[str])
    assert_type(perdure.run(bare, url="memory://"), int)
    perdure.enqueue(db, pay, Order(1), tenant="acme")
    crash_test(pay, Order(1), check=print, approve=False)
    with perdure.Client(pool_size=2) as client:
        run = client.tenant("acme").start(pay, Order(1))
        assert_type(run, perdure.ClientRun[list[str]])
        assert_type(run.result(timeout=1), list[str])
        assert_type(run.state(), perdure.RunState)
        assert_type(next(run.events()), perdure.Event)
        assert_type(client.run(bare, timeout=1), int)
        assert_type(client.get("id", output=Order).result(), Order)
        assert_type(client.runs(status="failed"), list[perdure.RunState])
        assert_type(client.enqueue(db, pay, Order(1)), str)

        client.runs(state="failed")  # type: ignore
        run.signal(1)  # type: ignore
        client.start(pay, "an order")  # type: ignore
        client.run(pay)  # type: ignore
        client.enqueue(db, pay, 1)  # type: ignore
        client.schedule("daily", pay, 1, cron="0 9 * * *")  # type: ignore
    perdure.run(pay, "an order")  # type: ignore
    perdure.run(pay)  # type: ignore
    perdure.enqueue(db, pay, "an order")  # type: ignore
    crash_test(pay, "an order", check=print)  # type: ignore

async def wrong_input(ctx: Context, rt: Runtime) -> None:
    await rt.run(pay, "an order")  # type: ignore
    await rt.run(pay, {"cents": 1})  # type: ignore
    await rt.run(pay, None)  # type: ignore
    await rt.run(pay)  # type: ignore
    await rt.run(bare, 1)  # type: ignore
    await rt.run(count, "three")  # type: ignore
    await rt.run(either, ["one"])  # type: ignore
    await rt.start(pay, 1)  # type: ignore
    await rt.schedule("daily", pay, 1, cron="0 9 * * *")  # type: ignore
    await rt.schedule("daily", pay, cron="0 9 * * *")  # type: ignore
    await ctx.call(pay, "an order")  # type: ignore
    await ctx.call(pay)  # type: ignore
    await ctx.start(pay, 1)  # type: ignore
    await ctx.start(bare, 1, detach=True)  # type: ignore

async def wrong(ctx: Context, rt: Runtime) -> None:
    await ctx.call(bank.undecorated, "1")  # type: ignore
    await ctx.call(credit, "1")  # type: ignore
    await ctx.call(charge, order="an order")  # type: ignore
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
def test_mypy_knows_the_results_and_reports_wrong_arguments(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # With the project's own options, mypy reuses the cache of the check that `scripts/test --all` has made.
    command = [sys.executable, "-m", "mypy", "--strict", program, "examples"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_pyright_knows_the_results_and_reports_wrong_arguments(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"extraPaths": [str(ROOT)], "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(options))
    command = ["node", npm.package("pyright", PYRIGHT) / "index.js", "--pythonpath", sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
