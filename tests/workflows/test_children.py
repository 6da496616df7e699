"""Trees of runs."""

import asyncio

import pytest

from perdure import (
    Agent,
    Budget,
    Caller,
    Context,
    NotAllowed,
    NotExecuted,
    RunCancelled,
    RunFailed,
    Supervision,
    ToolFailed,
    Usage,
    tool,
    workflow,
)
from perdure.fabric.storage.store import Store
from perdure.testing import FunctionModel, ScriptedModel, call, settle
from tests.support.waiting import eventually, logged

PRICE = Usage(10, 0, cost=0.01)


async def test_requests_usage_and_text_of_a_grandchild_show_at_the_root(connect):
    @tool(approval=True)
    async def pay() -> str:
        return "paid"

    clerk = Agent("clerk", model=ScriptedModel([call("pay"), "all paid"], usage=PRICE), tools=[pay])
    boss = Agent(
        "boss", model=ScriptedModel([call("clerk", input="pay"), "done"], usage=PRICE), tools=[clerk]
    )

    @workflow
    async def top(ctx: Context) -> list:
        return [await ctx.call(boss, "go"), ctx.usage().tokens]

    async with connect(top, boss) as rt:
        run = await rt.start(top)
        [request] = (await run.wait()).requests
        await rt.approve(request.id)
        events = [each async for each in run.stream()]
        assert await run.result() == ["done", 40]
        assert (await run.state()).usage.tokens == 40
        assert "".join(each.data["text"] for each in events if each.kind == "text.delta") == "all paiddone"
        assert [each.kind for each in events].count("run.completed") == 3 and events[-1].run_id == run.id
        for index, event in enumerate(events):
            rest = [(each.run_id, each.kind) async for each in run.stream(event.cursor)]
            assert rest == [(each.run_id, each.kind) for each in events[index + 1 :]]


@pytest.mark.parametrize("force", [False, True])
async def test_cancel_reaches_the_whole_tree_but_not_a_detached_child(connect, force):
    @workflow
    async def nested(ctx: Context, depth: int) -> None:
        if depth == 2:
            await ctx.start("nested", 0, detach=True, id="detached")
        await (ctx.call("nested", depth - 1) if depth else ctx.ask("Well?"))

    async with connect(nested) as rt:
        run = await rt.start(nested, 2)
        await settle(rt)
        await run.cancel(force=force)
        assert [each.run_id for each in await rt.requests()] == ["detached"]
        await settle(rt)
        assert sorted(each.status for each in await rt.runs()) == ["cancelled"] * 3 + ["waiting"]


async def test_a_handle_can_signal_await_and_cancel(connect, clock):
    @workflow
    async def echo(ctx: Context) -> int:
        return await ctx.receive("value", int)

    @workflow
    async def parent(ctx: Context) -> list:
        kept, dropped, _ = [await ctx.start(echo) for _ in range(3)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(kept.result(), 1)
        await kept.signal("value", 7)
        await dropped.cancel("enough")
        with pytest.raises(RunCancelled, match="enough"):
            await dropped.result()
        return [await kept.result(), await kept.result()]

    async with connect(parent, echo, clock=clock) as rt:
        run = await rt.start(parent)
        await settle(rt)
        await clock.advance(1)
        assert await run.result() == [7, 7]
        await settle(rt)
        assert sorted(each.status for each in await rt.runs(agent=echo)) == [
            "cancelled",
            "cancelled",
            "completed",
        ]


async def test_resuming_the_root_resumes_the_child_that_it_died_of(connect):
    calls = []

    async def work(name: str) -> str:
        calls.append(name)
        if calls == ["first", "second"]:
            raise NotExecuted
        return name

    @workflow
    async def child(ctx: Context) -> str:
        return await ctx.call(work, "first") + await ctx.call(work, "second")

    @workflow
    async def parent(ctx: Context) -> str:
        return await ctx.call(child)

    async with connect(parent, child) as rt:
        run = await rt.start(parent)
        with pytest.raises(RunFailed, match="tool_failed"):
            await run.result()
        await run.resume()
        assert await run.result() == "firstsecond"
        assert [each.kind async for each in run.stream()].count("tool.started") == 3
    assert calls == ["first", "second", "second"]


async def test_a_spent_budget_fails_the_child_that_asked_after_a_warning(connect):
    shown = []

    def reply(messages):
        shown.append(messages[-1].text)
        return call("again")

    spender = Agent("spender", model=FunctionModel(reply, usage=PRICE))

    @workflow(budget=Budget(tokens=50))
    async def parent(ctx: Context) -> str:
        try:
            return await ctx.call(spender, "go", budget=Budget(tokens=1000))
        except RunFailed as error:
            return error.code

    async with connect(parent, spender) as rt:
        assert await rt.run(parent) == "budget_exceeded"
    assert ["nearly spent" in each for each in shown] == [False] * 4 + [True]


async def test_the_children_budget_is_exact_and_recursion_is_stopped(connect):
    @workflow
    async def spread(ctx: Context, width: int) -> None:
        await asyncio.gather(*(ctx.call("spread", width) for _ in range(width)))

    async with connect(spread, settings={"max_depth": 4}) as rt:
        with pytest.raises(RunFailed, match="budget_exceeded"):
            await rt.run(spread, 3, budget=Budget(children=7))
        await settle(rt)
        assert len(await rt.runs()) == 8
        with pytest.raises(RunFailed, match="too_deep"):
            await rt.run(spread, 1)


async def test_a_handoff_goes_on_in_the_same_run_and_keeps_the_thread(connect):
    def billing_reply(messages):
        return call("transfer_to_triage") if messages[-1].text == "back" else "billing here"

    def triage_reply(messages):
        return call("transfer_to_billing") if messages[-1].text == "bill" else "triage here"

    billing = Agent("billing", model=FunctionModel(billing_reply), handoffs=["triage"])
    triage = Agent("triage", model=FunctionModel(triage_reply), handoffs=[billing])
    async with connect(triage) as rt:
        said = [await rt.run(triage, each, thread="t") for each in ("hi", "bill", "more", "back", "more")]
        assert said == ["triage here", "billing here", "billing here", "triage here", "triage here"]
        assert len(await rt.runs()) == 5
        await rt.fork(triage, "t", at=(await rt.history(triage, "t"))[3].id, to="u")
        assert await rt.run(triage, "more", thread="u") == "billing here"


async def test_a_supervised_child_keeps_its_effects_and_its_parent_hears_only_the_end(connect, clock):
    calls = []

    async def work(name: str) -> None:
        calls.append(name)
        if name == "second":
            raise NotExecuted

    @workflow
    async def child(ctx: Context) -> None:
        await ctx.call(work, "first")
        await ctx.call(work, "second")

    @workflow
    async def parent(ctx: Context) -> str:
        with pytest.raises(RunFailed) as failure:
            await ctx.call(child, supervision=Supervision(restarts=2))
        return failure.value.code

    async with connect(parent, child, clock=clock) as rt:
        run = await rt.start(parent)
        for tries in (1, 2):
            await settle(rt)
            assert calls.count("second") == tries and (await run.state()).status == "waiting"
            await clock.advance(60)
        assert await run.result() == "tool_failed"
    assert calls == ["first", "second", "second", "second"]


async def test_a_supervised_parent_keeps_the_siblings_of_the_child_that_failed(connect, clock):
    calls = []

    async def work(name: str) -> str:
        calls.append(name)
        if name == "flaky" and calls.count(name) == 1:
            raise NotExecuted
        return name

    @workflow
    async def child(ctx: Context, name: str) -> str:
        await ctx.call(work, name)
        await ctx.sleep(30)
        return name

    @workflow
    async def parent(ctx: Context) -> list:
        return await asyncio.gather(ctx.call(child, "slow"), ctx.call(child, "flaky"))

    async with connect(parent, child, clock=clock) as rt:
        run = await rt.start(parent, supervision=Supervision(restarts=1))
        for _ in range(2):
            await settle(rt)
            await clock.advance(60)
        assert await run.result() == ["slow", "flaky"]
    assert sorted(calls) == ["flaky", "flaky", "slow"]


async def test_trust_never_rises_down_the_tree(connect):
    @workflow(trust="owner")
    async def guarded(ctx: Context) -> str:
        return "in"

    @workflow
    async def who(ctx: Context) -> str:
        return f"{ctx.caller.id} {ctx.caller.trust}"

    @workflow
    async def climb(ctx: Context) -> str:
        for detach in (False, True):
            with pytest.raises(NotAllowed, match="cannot have owner"):
                await ctx.start(who, caller=Caller("visitor", "owner"), detach=detach)
            with pytest.raises(ToolFailed, match="owner"):
                await ctx.start(guarded, detach=detach)
        return await ctx.call(who)

    async with connect(climb, who, guarded) as rt:
        assert await rt.run(climb, caller=Caller("visitor", "user")) == "visitor user"
        assert await rt.runs(agent=guarded) == []


async def test_named_child_threads_belong_to_their_parent_s_and_are_deleted_with_it(connect):
    counter = Agent("counter", model=FunctionModel(lambda messages: str(len(messages))))

    @workflow
    async def chat(ctx: Context) -> list:
        return [await ctx.call(counter, "hi", thread=thread) for thread in ("notes", "notes", None)]

    async with connect(chat, counter) as rt:
        assert await rt.run(counter, "hi", thread="notes") == "1"
        assert await rt.run(chat, thread="a") == ["1", "3", "1"]
        assert await rt.run(chat, thread="a") == ["5", "7", "1"]
        assert await rt.run(chat, thread="b") == ["1", "3", "1"]
        assert await rt.delete(chat, "a") == 8
        assert len(await rt.runs()) == 5
        assert await rt.run(chat, thread="a") == ["1", "3", "1"]


async def test_large_values_pass_down_and_up_and_through_signals(connect):
    @workflow
    async def child(ctx: Context, text: str) -> str:
        return text + await ctx.receive("more", str)

    @workflow
    async def parent(ctx: Context, text: str) -> str:
        handle = await ctx.start(child, text)
        await handle.signal("more", text)
        return await handle.result()

    async with connect(parent, child) as rt:
        assert await rt.run(parent, "é" * 200_000) == "é" * 400_000


async def test_a_large_output_that_is_being_fetched_survives_a_shutdown(connect, monkeypatch):
    fetching, data = asyncio.Event(), Store.data

    async def stuck(self, tenant, run_id, entry, *more):
        if entry.kind == "run.completed" and not fetching.is_set():
            fetching.set()
            await asyncio.Future()
        return await data(self, tenant, run_id, entry, *more)

    @tool(effect="idempotent")
    async def meanwhile() -> None:
        await fetching.wait()

    @workflow
    async def child(ctx: Context) -> str:
        return "x" * 100_000

    @workflow
    async def parent(ctx: Context) -> int:
        return len((await asyncio.gather(ctx.call(child), ctx.call(meanwhile)))[0])

    monkeypatch.setattr(Store, "data", stuck)
    async with connect(parent, child, settings={"drain": 0}) as rt:
        run = await rt.start(parent)
        await eventually(lambda: logged(run, "tool.completed"))
    async with connect(parent, child) as rt:
        assert await asyncio.wait_for((await rt.get(run.id)).result(), 20) == 100_000


async def test_a_resumed_run_that_fails_again_names_the_real_cause_and_leaves_no_child_running(connect):
    @workflow
    async def child(ctx: Context, fails: bool) -> None:
        assert not fails
        await ctx.receive("never")

    @workflow
    async def parent(ctx: Context) -> None:
        await asyncio.gather(ctx.call(child, False), ctx.call(child, True))

    async with connect(parent, child) as rt:
        run = await rt.start(parent)
        await settle(rt)
        await run.resume()
        with pytest.raises(RunFailed, match="failed: AssertionError"):
            await asyncio.wait_for(run.result(), 20)
        await settle(rt)
        assert [each.status.ended for each in await rt.runs()] == [True] * 3
