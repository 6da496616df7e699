import asyncio

import pytest

import perdure
from perdure import Agent, Conflict, InvalidInput, RequestNotFound, RunFailed, RunNotFound, ThreadBusy
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.engine.test_approvals import refunder
from tests.engine.test_loop import add
from tests.support.waiting import reaches


async def recount(messages):
    await asyncio.sleep(0)
    return ",".join(message.text for message in messages if message.role == "user")


parrot = Agent("parrot", model=FunctionModel(recount))


async def test_a_threads_runs_go_one_at_a_time_in_order_across_workers(connect):
    async with connect(parrot) as rt, connect(parrot):
        runs = [await rt.start(parrot, str(n), thread="t", priority=n) for n in range(12)]
        answers = [await run.result() for run in runs]
    assert answers == [",".join(map(str, range(n + 1))) for n in range(12)]


async def test_a_waiting_run_holds_its_thread(connect):
    async with connect(refunder()[0]) as rt:
        first = await rt.start("a", "one", thread="t", id="first")
        state = await first.wait()
        with pytest.raises(ThreadBusy):
            await rt.start("a", "two", thread="t", busy="reject", id="rejected")
        with pytest.raises(RunNotFound):
            await rt.get("rejected")
        assert (await rt.start("a", "one", thread="t", id="first", busy="reject")).id == "first"
        second = await rt.start("a", "two", thread="t")
        assert (await second.state()).reason == "the runs ahead of it on its thread"
        assert await second.wait(ahead=True) == state
        await rt.approve(state.requests[0].id)
        await second.result()


async def test_the_same_id_gives_the_same_run_and_other_work_under_it_is_a_conflict(connect):
    async with connect(parrot, refunder()[0]) as rt:
        runs = await asyncio.gather(*(rt.start(parrot, "hi", id="x") for _ in range(10)))
        assert {await run.result() for run in runs} == {"hi"}
        assert await rt.run(parrot, "hi", id="x") == "hi"
        assert len(await rt.runs()) == 1
        for agent, input, thread, what in [
            (parrot, "ho", None, "input"),
            ("a", "hi", None, "agent"),
            (parrot, "hi", "t", "thread"),
        ]:
            with pytest.raises(Conflict, match=f"another {what}"):
                await rt.start(agent, input, id="x", thread=thread)


async def test_a_delayed_run_joins_the_queue_when_it_is_due(connect, clock):
    async with connect(parrot, clock=clock) as rt:
        later = await rt.start(parrot, "later", thread="t", delay=3600)
        assert await rt.run(parrot, "now", thread="t") == "now"
        assert (await later.state()).status == "queued"
        await clock.advance(3600)
        assert await later.result() == "now,later"


async def test_a_failed_run_cannot_resume_once_its_thread_has_moved_on(connect):
    async with connect(Agent("a", model=ScriptedModel([]))) as rt:
        first, second = [await rt.start("a", "go", thread="t") for _ in range(2)]
        with pytest.raises(RunFailed, match="the script has only 0"):
            await second.result()
        with pytest.raises(Conflict, match="has a later run"):
            await first.resume()


async def test_history_comes_in_pages_that_join_up_at_every_size(connect):
    def reply(messages):
        return [call("add", a=n) for n in range(3)] if messages[-1].role == "user" else "ok"

    async with connect(Agent("a", model=FunctionModel(reply), tools=[add])) as rt:
        for n in range(3):
            await rt.run("a", str(n), thread="t", id=f"with/slash/{n}")
        whole = await rt.history("a", "t")
        assert len(whole) == len({message.id for message in whole}) == 18
        for size in range(1, 20):
            paged = await rt.history("a", "t", limit=size)
            while page := await rt.history("a", "t", limit=size, before=paged[0].id):
                paged = page + paged
            assert paged == whole
        with pytest.raises(InvalidInput, match="has no message"):
            await rt.history("a", "t", before="nonsense")


@pytest.mark.slow
async def test_each_turn_stores_the_same_however_long_the_thread_is(backend):
    agent = Agent("a", model=FunctionModel(lambda messages: "y" * 1000))
    async with perdure.connect(backend, agents=[agent]) as rt:
        for n in range(120):
            await rt.run(agent, "x" * 1000, thread="t", id=str(n))
        assert len(await rt.history(agent, "t")) == 240
    first, last = [
        sum(len(each.data) for each in await backend.events.read("default", id, 0, 99)) for id in ("0", "119")
    ]
    assert last - first < 20


async def test_runs_are_listed_newest_first_with_filters_and_pages(connect):
    async with connect(parrot, refunder()[0]) as rt:
        for n in range(5):
            await rt.run(parrot, "hi", id=f"r{n}", thread=f"t{n % 2}")
        await reaches(await rt.start("a", "go", id="w"), "waiting")

        async def ids(**filters):
            return [state.id for state in await rt.runs(**filters)]

        assert await ids(limit=2) == ["w", "r4"]
        assert await ids(after="r2") == ["r1", "r0"]
        assert await ids(agent=parrot, thread="t1") == ["r3", "r1"]
        assert [len(state.requests) for state in await rt.runs(status="waiting")] == [1]


async def test_tenants_share_a_worker_and_nothing_else(connect):
    async with connect(parrot, refunder()[0]) as rt:
        acme, other = rt.tenant("acme"), rt.tenant("other")
        assert await acme.run(parrot, "mine", thread="t", id="x") == "mine"
        assert await other.run(parrot, "theirs", thread="t", id="x") == "theirs"
        (request,) = (await (await acme.start("a", "go", id="y")).wait()).requests
        assert await other.requests() == await rt.runs() == await rt.history(parrot, "t") == []
        with pytest.raises(RunNotFound):
            await other.get("y")
        with pytest.raises(RequestNotFound):
            await other.approve(request.id)


async def test_a_worker_leaves_the_runs_of_agents_that_it_lacks(connect):
    async with connect(parrot) as rt, connect(worker=False) as client:
        foreign = await client.start("stranger", "hi")
        await rt.run(parrot, "hi")
        assert (await foreign.state()).reason == "a worker that has the agent stranger"
        with pytest.raises(RunFailed, match="got a int as input"):
            await client.run("parrot", 42)
