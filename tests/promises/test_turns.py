"""Denials, handoffs, cut-off calls, cancels and replay, beyond the case of one agent with one tool."""

import asyncio
import threading

import pytest

import perdure
from perdure import Agent, Approval, Context, LLMResponse, RunFailed, tool, workflow
from perdure.capabilities import Chains
from perdure.kernel.llm.client import StopReason
from perdure.kernel.tools.tool import ToolRules, ToolSpec
from perdure.testing import FunctionModel, ScriptedModel, call, settle
from tests.engine.test_trouble import Troubled
from tests.providers.conftest import no_provider_settings, server, wire  # noqa: F401
from tests.providers.wires import Call, model_for
from tests.support.waiting import eventually


@pytest.mark.parametrize("shape", ["class", "agent", "workflow", "in a workflow", "in a script"])
async def test_a_denial_holds_for_every_kind_of_tool(shape):
    ran = []

    class Handmade:
        spec, rules = ToolSpec("pay", "Pay.", {"type": "object"}), ToolRules()

        def validate(self, arguments):
            return arguments

        async def approval(self, arguments): ...

        async def invoke(self, ctx, arguments):
            ran.append(shape)

        async def reconcile(self, ctx, arguments): ...

    async def pay() -> None:
        ran.append(shape)

    async def body(ctx: Context) -> None:
        await ctx.call(pay) if shape == "in a workflow" else ran.append(shape)

    given, use = {
        "class": (Handmade(), call("pay")),
        "agent": (
            Agent("pay", model=FunctionModel(lambda _: ran.append(shape) or "Paid.")),
            call("pay", input="x"),
        ),
        "workflow": (workflow(name="pay")(body), call("pay")),
        "in a workflow": (workflow(body), call("body")),
        "in a script": (pay, call("run_script", code="await pay()")),
    }[shape]
    agent = Agent("a", model=ScriptedModel([use, "Over."]), tools=[given], augments=[Chains()])

    def policy(action):
        return Approval() if action.tool == "pay" else perdure.Allow()

    async with perdure.connect("memory://", agents=[agent], policy=policy) as rt:
        for decide, expected in ((rt.deny, []), (rt.approve, [shape])):
            run = await rt.start(agent, "Pay.")
            await decide((await run.wait()).requests[0].id)
            assert (await run.result(), ran) == ("Over.", expected)


async def test_a_handoff_passes_on_no_stray_reasoning(wire, server):  # noqa: F811
    model = model_for(wire, server)
    expert = Agent("expert", model=model, instructions="You know more.")
    front = Agent("front", model=model, handoffs=[expert])
    server.answer(
        wire.reply("", Call(name="transfer_to_expert", raw="{}"), signature="SIGNED"), wire.reply("Hi.")
    )
    async with perdure.connect("memory://", agents=[front]) as rt:
        assert await rt.run(front, "Help.") == "Hi."
    assert len(wire.check(server.last)) == 1 and b"You know more." in server.requests[-1].raw


async def test_a_model_whose_calls_are_always_cut_off_is_not_asked_for_ever():
    ran, asked = [], []

    async def save() -> None:
        ran.append(True)

    def reply(messages):
        asked.append(True)
        return LLMResponse((call("save"),), StopReason.LENGTH)

    agent = Agent("a", model=FunctionModel(reply), tools=[save], budget=perdure.Budget(steps=5))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        with pytest.raises(RunFailed):
            await rt.run(agent, "Save.")
    assert ran == [] and 1 < len(asked) <= 5


@pytest.mark.parametrize(("keep_parked", "replayed"), [(0, True), (60, False)])
async def test_a_pause_at_any_depth_repeats_no_effect_and_a_kept_body_is_not_replayed(keep_parked, replayed):
    done, entered = [], []

    async def work(depth: int) -> None:
        done.append(depth)

    @workflow
    async def nested(ctx: Context, depth: int) -> str:
        entered.append(depth)
        await ctx.call(work, depth)
        return await (ctx.call("nested", depth + 1) if depth < 2 else ctx.ask("Well?"))

    async with perdure.connect("memory://", agents=[nested], settings={"keep_parked": keep_parked}) as rt:
        run = await rt.start(nested, 0)
        await settle(rt)
        await rt.answer((await run.wait()).requests[0].id, "Yes.")
        assert (await run.result(), done) == ("Yes.", [0, 1, 2])
    assert [entered.count(depth) > 1 for depth in range(3)] == [replayed] * 3


async def test_a_read_tool_waits_for_no_commit():
    looked = asyncio.Event()

    async def held(commits, commit):
        if any(entry.kind == "model.completed" for each in commits for entry in each.events):
            await looked.wait()
        return await commit(commits)

    @tool(effect="read")
    async def look() -> None:
        looked.set()

    agent = Agent("a", model=ScriptedModel([call("look"), "Seen."]), tools=[look])
    async with asyncio.timeout(30), perdure.connect(Troubled(held), agents=[agent]) as rt:
        assert await rt.run(agent, "Look.") == "Seen."


async def test_a_cancel_closes_the_call_of_a_thread_that_goes_on():
    entered, finish = threading.Event(), threading.Event()

    @tool(effect="read")
    def look() -> None:
        entered.set()
        finish.wait(60)

    agent = Agent("a", model=ScriptedModel([call("look"), "Hello."]), tools=[look])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "Look.", thread="t")
        await eventually(entered.is_set)
        await run.cancel()
        assert await rt.run(agent, "Hi.", thread="t") == "Hello."
        finish.set()
        assert (await rt.history(agent, "t"))[2].text.startswith("Interrupted")
