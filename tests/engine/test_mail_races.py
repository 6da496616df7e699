"""Mail that comes while the worker waits for the backend's reply to something else."""

import asyncio

import pytest

import perdure
from perdure import Context, tool, workflow
from perdure.infrastructure.serving_factory import open_backend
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
    ran, fetches, fetching, over = [], [], asyncio.Event(), asyncio.Event()
    unread, commit = backend.inbox.unread, backend.commit

    async def signal():
        await (await client.get("r")).signal("other", 1)
        await fetching.wait()

    async def fetch(*args):
        """The first is the run's own, and is slow. The second is the call's, and the cancel overtakes it."""
        fetches.append(page := await unread(*args))
        if len(fetches) == 1:
            fetching.set()
            await over.wait()
        elif len(fetches) == 2:
            await (await rt.get("r")).cancel()
        else:
            over.set()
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
        over.set()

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
