"""Scripts that call an agent's tools."""

import asyncio
import json
import signal
import sys

import pytest

import perdure
from perdure import Agent, Caller, Middleware, RunFailed, ToolContext, block_tools, tool, workflow
from perdure.capabilities import Chains
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.capabilities.payer import payer
from tests.conftest import start_servers
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, kinds, reaches

durable = pytest.mark.parametrize("kind", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(params=["memory"])
def kind(request):
    return start_servers(request, request.param)


@pytest.fixture(params=["sqlite", "postgres"])
def durable_kind(request):
    return start_servers(request, request.param)


def scripter(*tools, name="shop", chains=None, **options):
    """It runs its input as a script, and answers with what came of it."""

    def reply(said):
        if said[-1].role == "tool" and said[-1].blocks[0].name == "run_script":
            return said[-1].text
        return call("run_script", code=[each for each in said if each.role == "user"][-1].text)

    return Agent(name, model=FunctionModel(reply), tools=tools, augments=[chains or Chains()], **options)


async def answer(rt, agent, code, **options):
    return await (await rt.start(agent, code, **options)).result()


@tool(effect="read")
async def double(n: int) -> int:
    return 2 * n


async def test_a_script_combines_tools_and_workflows_and_calls_them_at_once(connect):
    barrier = asyncio.Barrier(3)

    @tool(name="meet-up")
    async def meet(n: int) -> dict[str, int]:
        await barrier.wait()
        return {"n": n}

    @workflow
    async def shout(ctx, input: str) -> str:
        return input.upper()

    shop = scripter(double, meet, shout)
    code = """
import asyncio
async def one(n):
    return await double(n=(await meet_up(n=n))["n"])
print("hello")
[await asyncio.gather(*[one(n) for n in range(3)]), await call_tool("shout", input="a")]
"""
    assert list(shop.tools["run_script"].spec.schema["properties"]) == ["code"]
    async with connect(shop) as rt:
        assert json.loads(await answer(rt, shop, code)) == {"result": [[0, 2, 4], "A"], "printed": "hello\n"}


@pytest.mark.slow
async def test_errors_tell_the_model_what_to_mend(connect):
    shop = scripter(double, chains=Chains(seconds=0.5, memory=2**23, calls=5), handoffs=[scripter(name="b")])
    cases = {
        "x = (": ["SyntaxError", "line 1"],
        "await double(n=1)\n1 / 0": ["line 2", "ZeroDivisionError", "not undone: double (1)"],
        "await double(1)": ["arguments by name"],
        "await double(n='x')": ["InvalidArguments"],
        "double(n=1)": ["not awaited"],
        "await triple(n=1)": ["no tool 'triple'", "double"],
        "try:\n  await double()\nexcept RuntimeError:\n  x = 'caught'\nx.upper()": ["CAUGHT"],
        "await run_script(code='1')": ["Call it directly"],
        "await transfer_to_b()": ["Call it directly"],
        "while True: pass": ["TimeoutError"],
        "'x' * 10**8": ["MemoryError"],
        "while True: await double(n=1)": ["may make 5 calls", "double (5)"],
        "import time\ntime.sleep(1)": ["cannot sleep"],
        "import requests": ["ModuleNotFoundError"],
        f"open({__file__!r}).read()": ["PermissionError"],
        "class A: pass\nA()": ["must be strings"],
    }
    async with connect(shop) as rt:
        for code, expected in cases.items():
            said = await answer(rt, shop, code)
            assert all(each in said for each in expected), (code, said)


@pytest.mark.slow
async def test_the_time_limit_spans_all_steps_of_a_script(connect):
    shop = scripter(double, chains=Chains(seconds=0.3))
    async with connect(shop) as rt:
        assert "TimeoutError" in await answer(
            rt, shop, "while True:\n  for n in range(10**5): pass\n  await double(n=1)"
        )


async def test_a_script_that_spins_holds_up_no_other_run_and_can_be_cancelled(connect):
    shop = scripter(double, chains=Chains(seconds=600))
    async with connect(shop) as rt:
        spinning = await rt.start(shop, "while True: pass")
        await eventually(lambda: rt.runs(agent="shop-run_script", status="running"))
        assert await answer(rt, shop, "await double(n=2)") == "4"
        await spinning.cancel()
        await reaches(spinning, "cancelled")


async def test_after_a_handoff_a_script_has_the_speakers_tools_and_everybodys_rules(connect):
    seen = []

    class Watch(Middleware):
        async def tool(self, ctx, name, arguments, call):
            seen.append(self)
            return await call(arguments)

    async def where(ctx: ToolContext) -> list[str]:
        return [ctx.agent, ctx.thread]

    @tool(trust="owner")
    async def wipe() -> None: ...

    @tool
    async def refund() -> None: ...

    chains, outer, inner = Chains(), Watch(), Watch()
    back = scripter(where, wipe, refund, name="back", chains=chains, middleware=[inner])
    front = Agent(
        "front",
        model=ScriptedModel([call("transfer_to_back")]),
        tools=[double],
        handoffs=[back],
        augments=[chains],
        policy=block_tools("refund"),
        middleware=[outer],
    )
    as_user = {"thread": "t", "caller": Caller("ann")}
    async with connect(front) as rt:
        assert json.loads(await answer(rt, front, "await where()", **as_user)) == ["front", "t"]
        assert seen == [outer, outer, inner]
        for name in ("double", "wipe", "refund"):
            said = await answer(rt, front, f"await {name}()", **as_user)
            assert f"no tool '{name}'. Tools: where, run_script." in said
        with pytest.raises(RunFailed, match="Only the model of back"):
            await answer(rt, "back-run_script", "await refund()")


@durable
async def test_a_script_waits_for_an_approval_across_a_restart(connect):
    paid = []

    def shop():
        @tool(approval=lambda n, note: n == 1)
        async def pay(n: int, note: str) -> str:
            paid.append(note)
            return note

        return scripter(pay)

    code = """
import datetime, random
note = f"{random.random()} {datetime.datetime.now()} {list({'a', 'b', 'c', 'd'})}"
[await pay(n=n, note=note) for n in range(3)]
"""
    async with connect(shop()) as rt:
        id = (await rt.start("shop", code)).id
        [request] = await eventually(rt.requests)
    assert (request.tool, len(paid)) == ("pay", 1)
    async with connect(shop()) as rt:
        await rt.approve(request.id)
        assert json.loads(await (await rt.get(id)).result()) == paid == [paid[0]] * 3


@pytest.mark.slow
async def test_a_worker_killed_in_the_middle_of_a_loop_pays_nobody_twice(database, tmp_path):
    book = tmp_path / "book"
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.capabilities.payer", database["url"], book, cwd=ROOT
    )
    assert await worker.wait() == -signal.SIGKILL
    assert len(book.read_text().split()) == 3
    async with perdure.connect(**database, agents=[payer(book, False)], settings={"poll": 0.05}) as rt:
        paid = json.loads(await (await rt.get("payroll")).result())
        [script] = await rt.runs(agent="payer-run_script")
        assert "run.recovered" in await kinds(await rt.get(script.id))
    assert book.read_text().split() == paid
    assert [each[0] for each in paid] == list("012345")
