"""The arguments, defaults and shapes of the public API that no other test uses."""

import asyncio
import signal
from datetime import UTC, datetime, timedelta

import pytest

import perdure
from perdure import Agent, Budget, Caller, Context, Retry, ToolContext, tool, workflow
from perdure.testing import FunctionModel, ScriptedModel, call, settle
from tests.support.waiting import logged


async def test_descriptions_are_what_a_model_is_shown():
    shown = {}

    class Spy(perdure.Middleware):
        async def model(self, meta, request, call):
            shown.update(
                {each.name: (each.description, [*each.schema["properties"]]) for each in request.tools}
            )
            return await call(request)

    @workflow(name="audit", description="Audits.")
    async def flow(ctx: Context) -> None: ...

    expert = Agent("expert", model=ScriptedModel([]), description="Knows.")
    agent = Agent("a", model=ScriptedModel(["Hi."]), tools=[expert, flow], middleware=[Spy()])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Hi.")
    assert shown == {"expert": ("Knows.", ["input"]), "audit": ("Audits.", [])}


async def test_a_policy_a_tool_and_a_workflow_see_the_runs_fields():
    seen, caller = [], Caller(id="ann", trust="owner")

    def note(meta):
        seen.append((meta.run_id, meta.tenant, meta.thread, meta.caller, dict(meta.metadata)))

    def policy(action):
        note(action.meta)
        return perdure.Allow()

    @tool(effect="read")
    async def look(ctx: ToolContext) -> None:
        note(ctx)

    @workflow
    async def flow(ctx: Context) -> None:
        note(ctx)
        await ctx.call(look)

    async with perdure.connect("memory://", agents=[flow], policy=policy) as rt:
        await rt.tenant("acme").run(flow, id="r", thread="t", caller=caller, metadata={"plan": 1})
    assert seen == [("r", "acme", "t", caller, {"plan": 1})] * 3


async def test_a_run_has_fifty_steps_unless_it_is_given_others():
    agent = Agent("a", model=FunctionModel(lambda _: call("again")))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        for budget, steps in [(Budget(tokens=10**6), 50), (Budget(steps=2), 2)]:
            run = await rt.start(agent, "Go.", budget=budget)
            assert (await run.wait()).status == "failed"
            assert len(await logged(run, "model.completed")) == steps


async def test_retries_back_off_up_to_their_longest_wait(clock):
    def down(messages):
        raise perdure.ModelError("Down.", "overloaded", retryable=True)

    agent = Agent("a", model=FunctionModel(down), retries=Retry(attempts=5, initial=1, factor=100, max=7))
    async with perdure.connect("memory://", agents=[agent], clock=clock) as rt:
        run = await rt.start(agent, "Go.")
        for _ in range(4):
            await settle(rt)
            await clock.advance(7)
        assert (await run.wait()).status == "failed"
        waits = [each.data["until"] - each.at.timestamp() for each in await logged(run, "model.retrying")]
    assert len(waits) == 4 and waits[0] <= 1 < waits[-1] <= 7
    assert Retry() == Retry(attempts=None, initial=1, factor=2, max=60)


async def test_a_workflow_sleeps_until_a_date_and_events_carry_their_time(clock):
    @workflow
    async def naps(ctx: Context) -> datetime:
        await ctx.sleep(ctx.now() + timedelta(days=2))
        return ctx.now()

    began = datetime.fromtimestamp(clock.now(), UTC)
    async with perdure.connect("memory://", agents=[naps], clock=clock) as rt:
        run = await rt.start(naps)
        for _ in range(2):
            await settle(rt, timeout=timedelta(minutes=1))
            assert (await run.state()).status == "waiting"
            await clock.advance(timedelta(days=1))
        assert await run.result() == began + timedelta(days=2)
        first, *_, last = await logged(run)
    assert (first.run_id, first.seq, first.at, last.at) == (run.id, 1, began, began + timedelta(days=2))


async def test_a_detached_child_cannot_be_awaited():
    @workflow
    async def child(ctx: Context) -> None: ...

    @workflow
    async def parent(ctx: Context) -> None:
        await (await ctx.start(child, detach=True)).result()

    async with perdure.connect("memory://", agents=[parent, child]) as rt:
        with pytest.raises(perdure.RunFailed, match="detached"):
            await rt.run(parent)


async def test_connecting_installs_no_signal_handler_and_patches_nothing_of_asyncio():
    def ambient():
        functions = asyncio.sleep, asyncio.wait, asyncio.gather, asyncio.timeout, asyncio.Task
        return [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)), *functions]

    @workflow
    async def looks(ctx: Context) -> bool:
        return ambient() == before

    before = ambient()
    async with perdure.connect("memory://", agents=[looks]) as rt:
        assert await rt.run(looks)


def test_the_blocking_call_is_paused_by_the_run_ahead_of_it(tmp_path):
    @tool(approval=True)
    def pay() -> None: ...

    agent, url = Agent("a", model=ScriptedModel([call("pay")]), tools=[pay]), f"sqlite:///{tmp_path}/a.db"
    for id in ("first", "second"):
        with pytest.raises(perdure.RunPaused, match="first"):
            perdure.run(agent, "Pay.", url, thread="t", id=id)


def test_every_exported_error_is_a_perdure_error():
    exported = [getattr(perdure, name) for name in perdure.__all__]
    errors = [each for each in exported if isinstance(each, type) and issubclass(each, BaseException)]
    assert errors and all(issubclass(each, perdure.PerdureError) for each in errors)
