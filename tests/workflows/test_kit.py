"""What users test their own agents with."""

import asyncio
from datetime import timedelta

import pytest

from perdure import Agent, ConfigError, Context, tool, workflow
from perdure.testing import ScriptedModel, call, check_replay, override, settle
from tests.support.waiting import kinds


@pytest.fixture(params=["memory-kept", "sqlite-replayed"])
def mode(request):
    return request.param.split("-")


@tool
async def charge(cents: int) -> str:
    return "real"


def billing(cents):
    @workflow
    async def bill(ctx: Context) -> int:
        began = ctx.now()
        await ctx.call(charge, cents)
        await ctx.sleep(timedelta(days=30))
        return (ctx.now() - began).days

    return bill


async def test_a_month_passes_when_the_test_says_so(connect, clock):
    async with connect(billing(1), clock=clock) as rt:
        run = await rt.start("bill")
        for days, status in [(0, "waiting"), (29, "waiting"), (1, "completed")]:
            await clock.advance(timedelta(days=days))
            await settle(rt)
            assert (await run.state()).status == status
        assert await run.result() == 30


async def test_settle_says_why_it_cannot(connect):
    release = asyncio.Event()

    async def stuck(cents):
        await release.wait()

    with override(charge, fn=stuck):
        async with connect(billing(1)) as rt, connect(worker=False) as client:
            await rt.start("bill")
            with pytest.raises(TimeoutError, match="still executing"):
                await settle(rt, timeout=0.05)
            release.set()
            with pytest.raises(ConfigError, match="needs a worker"):
                await settle(client)


async def test_an_override_lasts_for_its_block(connect):
    clerk = Agent("clerk", model="anthropic:none", tools=[charge])
    with override(clerk, model=ScriptedModel([call("charge", cents=1), "done"])):
        async with connect(clerk) as rt:
            with override(charge, fn=lambda cents: f"fake {cents}"):
                await rt.run(clerk, "go", thread="a")
            await rt.run(clerk, "go", thread="b")
            assert [(await rt.history(clerk, each))[2].text for each in "ab"] == ["fake 1", "real"]
    assert clerk.model == "anthropic:none"
    with pytest.raises(ConfigError), override(clerk, fn=print):
        pass


async def test_check_replay_names_the_runs_that_a_deploy_would_block(connect):
    async with connect(billing(1)) as rt:
        run = await rt.start("bill")
        await settle(rt)
        before = await kinds(run)
        assert await check_replay(run) == await check_replay(rt, billing(1)) == 1
        with pytest.raises(AssertionError, match=rf"{run.id}.*cents=1.*cents=2"):
            await check_replay(rt, billing(2))
        assert await check_replay(rt.tenant("other"), billing(2)) == 0
        assert await kinds(run) == before
        await run.cancel()
        await settle(rt)
        assert await check_replay(run) == 1


async def test_check_replay_covers_every_tenant_unless_one_is_chosen(connect):
    async with connect(billing(1)) as rt, connect(worker=False) as client:
        for tenant in ("acme", "shop"):
            await rt.tenant(tenant).start("bill", id="B-1")
        await settle(rt)
        assert await check_replay(rt) == 2
        assert await check_replay(rt.tenant("shop")) == 1
        assert await check_replay(rt.tenant("default"), billing(2)) == 0
        with pytest.raises(AssertionError, match=r"B-1.*tenant acme.*\n.*B-1.*tenant shop"):
            await check_replay(client, billing(2))
        with pytest.raises(ConfigError, match="no code to check"):
            await check_replay(client)
