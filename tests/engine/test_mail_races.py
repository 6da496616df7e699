"""Mail that comes while the worker waits for the backend's reply to something else."""

import asyncio

import pytest

import perdure
from perdure import Agent, Context, Middleware, tool, workflow
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel.llm.client import LLMResponse
from perdure.testing import FunctionModel
from tests.support.waiting import reaches


@pytest.fixture
async def backend():
    async with open_backend("memory://") as backend:
        yield backend


@pytest.fixture
async def client(backend):
    async with perdure.connect(backend, worker=False) as client:
        yield client


@pytest.mark.parametrize("effect", ["read", "once"])
async def test_a_cancel_that_comes_while_other_mail_is_fetched_stops_the_tool(
    backend, client, monkeypatch, effect
):
    ran, fetches, fetching = [], [], asyncio.Event()
    unread, commit = backend.inbox.unread, backend.commit

    async def signal():
        await (await client.get("r")).signal("other", 1)
        await fetching.wait()

    async def fetch(*args):
        """The call comes to wait for the first fetch, and the cancel overtakes that."""
        fetches.append(page := await unread(*args))
        if len(fetches) == 1:
            fetching.set()
            for _ in range(50):
                await asyncio.sleep(0)
            await (await rt.get("r")).cancel()
        return page

    async def signal_at_the_barrier(commits):
        if any(event.kind == "tool.started" for each in commits for event in each.events):
            await signal()
        return await commit(commits)

    async def signal_at_the_gate():
        if effect == "read":
            await signal()
        return False

    @tool(effect=effect, approval=signal_at_the_gate)
    async def act() -> None:
        ran.append(1)

    @workflow
    async def job(ctx: Context) -> None:
        await ctx.call(act)

    monkeypatch.setattr(backend.inbox, "unread", fetch)
    if effect == "once":
        monkeypatch.setattr(backend, "commit", signal_at_the_barrier)
    async with perdure.connect(backend, agents=[job]) as rt:
        state = await (await rt.start(job, id="r")).wait()
        assert (ran, state.status) == ([], "cancelled")


@pytest.mark.parametrize("keep_parked", [0, 60])
async def test_a_cancel_that_comes_while_the_run_is_claimed_stops_the_tool(
    backend, clock, monkeypatch, keep_parked
):
    ran, claim = [], backend.scheduler.claim

    async def overtaken(asked):
        leases = await claim(asked)
        if leases and leases[0].run.seq > 1:
            await (await rt.get("r")).cancel()
        return leases

    @tool(effect="read")
    async def act() -> None:
        ran.append(1)

    @workflow
    async def job(ctx: Context) -> None:
        await ctx.sleep(60)
        await ctx.call(act)

    monkeypatch.setattr(backend.scheduler, "claim", overtaken)
    settings = {"keep_parked": keep_parked, "poll": 0.05}
    async with perdure.connect(backend, agents=[job], clock=clock, settings=settings) as rt:
        run = await rt.start(job, id="r")
        await reaches(run, "waiting")
        await clock.advance(60)
        await reaches(run, "cancelled")
        assert ran == []


@pytest.mark.parametrize("effect", ["read", "once"])
async def test_signals_that_never_pause_do_not_keep_a_run_from_its_calls(backend, monkeypatch, effect):
    ran, unread = [], backend.inbox.unread

    async def overtaken(*args):
        page = await unread(*args)
        if len(ran) < 5:
            await (await rt.get("r")).signal("other", 1)
        return page

    @tool(effect=effect)
    async def act() -> None:
        ran.append(1)
        await (await rt.get("r")).signal("other", 1)

    @workflow
    async def job(ctx: Context) -> None:
        for _ in range(5):
            await ctx.call(act)

    monkeypatch.setattr(backend.inbox, "unread", overtaken)
    async with perdure.connect(backend, agents=[job]) as rt:
        await reaches(await rt.start(job, id="r"), "completed")
        assert len(ran) == 5


@pytest.fixture
def flood(backend, monkeypatch):
    """Has a signal overtake every fetch of a run's mail, until an event is set."""
    unread = backend.inbox.unread

    async def start(run, over):
        async def overtaken(*args):
            page = await unread(*args)
            if not over.is_set():
                await run.signal("other", 1)
                await asyncio.sleep(0)
            return page

        monkeypatch.setattr(backend.inbox, "unread", overtaken)
        await run.signal("other", 1)

    return start


async def test_signals_that_never_pause_do_not_keep_a_cancel_from_the_tool(backend, flood):
    started, stopped = asyncio.Event(), asyncio.Event()

    @tool(effect="idempotent")
    async def act() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @workflow
    async def job(ctx: Context) -> None:
        await ctx.call(act)

    async with perdure.connect(backend, agents=[job]) as rt:
        run = await rt.start(job)
        await started.wait()
        await flood(run, stopped)
        await run.cancel()
        await reaches(run, "cancelled")


async def test_signals_that_never_pause_do_not_keep_waits_from_ending_in_order(backend, flood):
    names, started, heard = ["a", "b", "c"], asyncio.Event(), asyncio.Event()

    @tool(effect="read")
    async def stay() -> None:
        started.set()
        await heard.wait()

    @tool(effect="read")
    async def report() -> None:
        heard.set()

    @workflow
    async def job(ctx: Context) -> list[str]:
        order = []

        async def hear(name):
            await ctx.receive(name)
            order.append(name)
            if len(order) == len(names):
                await ctx.call(report)

        await asyncio.gather(*map(hear, names), ctx.call(stay))
        return order

    async def after_three_signals(*args):
        """They are sent after the fetch began, and it brings them all."""
        while unsent:
            await run.signal(unsent.pop(0), 1)
        return await unread(*args)

    async with perdure.connect(backend, agents=[job]) as rt:
        run, unsent = await rt.start(job), list(names)
        await started.wait()
        await flood(run, heard)
        unread, backend.inbox.unread = backend.inbox.unread, after_three_signals
        await reaches(run, "completed")
        assert await run.result() == names


async def test_a_cancel_that_comes_while_the_model_is_chosen_stops_the_request(backend, monkeypatch):
    asked, choosing, chosen, unread = [], asyncio.Event(), asyncio.Event(), backend.inbox.unread

    async def choose(meta):
        choosing.set()
        await cancelled.wait()
        chosen.set()
        return FunctionModel(lambda messages: asked.append(1) or "Hello")

    async def late(*args):
        await chosen.wait()
        return await unread(*args)

    agent, cancelled = Agent("clerk", model=choose), asyncio.Event()
    async with perdure.connect(backend, agents=[agent]) as rt:
        run = await rt.start(agent, "Hi")
        await choosing.wait()
        monkeypatch.setattr(backend.inbox, "unread", late)
        await run.cancel()
        cancelled.set()
        await reaches(run, "cancelled")
        assert asked == []


async def test_on_end_is_not_called_while_announced_steering_is_unread(backend, monkeypatch):
    ends, asked, steered, unread = [], asyncio.Event(), asyncio.Event(), backend.inbox.unread
    answers, answered = ["first", "second"], asyncio.Event()

    class Model:
        async def generate(self, request, on_text):
            asked.set()
            await steered.wait()
            answered.set()
            return LLMResponse((perdure.Text(answers.pop(0)),))

    class Bill(Middleware):
        async def on_end(self, meta, status, output):
            ends.append(output)

    async def overtaken(*args):
        """Steering and the model's last answer both come before this fetch is back."""
        monkeypatch.setattr(backend.inbox, "unread", unread)
        page = await unread(*args)
        await rt.start(agent, "And more", thread="t", busy="steer")
        steered.set()
        await answered.wait()
        for _ in range(50):  # the body takes some turns of the loop to return
            await asyncio.sleep(0)
        return page

    agent = Agent("clerk", model=Model(), middleware=[Bill()])
    async with perdure.connect(backend, agents=[agent]) as rt:
        run = await rt.start(agent, "Hi", thread="t")
        await asked.wait()
        monkeypatch.setattr(backend.inbox, "unread", overtaken)
        await run.signal("other", 1)
        await reaches(run, "completed")
        assert ends == ["second"]
