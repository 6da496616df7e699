"""`rt.pause` and `rt.unpause`."""

import asyncio

import pytest

import perdure
from perdure import Agent, Caller, Context, InvalidInput, NotAllowed, tool, workflow
from perdure.fabric.commands import pausing
from perdure.fabric.storage import pauses
from perdure.testing import ScriptedModel, call, settle
from tests.engine.test_trouble import Troubled
from tests.support.waiting import eventually, reaches


class Bank:
    """`pay("slow")` waits for `release`."""

    def __init__(self):
        self.paid, self.release = [], asyncio.Event()

        @tool
        async def pay(what: str) -> str:
            self.paid.append(what)
            if what == "slow":
                await self.release.wait()
            return what

        @workflow
        async def payer(ctx: Context, items: list[str]) -> None:
            for each in items:
                await ctx.call(pay, each)

        @workflow
        async def boss(ctx: Context, items: list[str]) -> None:
            await ctx.call(payer, items)

        @workflow
        async def tidy(ctx: Context) -> None:
            try:
                await ctx.receive("never")
            finally:
                await ctx.call(pay, "refund")

        self.pay, self.payer, self.agents = pay, payer, [payer, boss, tidy]

    def began(self):
        return eventually(lambda: "slow" in self.paid)


@pytest.fixture
def bank():
    return Bank()


def held(run, what="the agent payer"):
    return reaches(run, "queued", f"an unpause, as {what} is paused")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"encryption_key": "0123456789abcdef" * 4}], ids=["plain", "sealed"]
)
async def test_another_workers_run_stops_before_its_next_effect_and_new_runs_queue(connect, bank, settings):
    async with connect(*bank.agents, settings=settings), connect(worker=False, settings=settings) as rt:
        under_way = await rt.start("payer", ["slow", "second"])
        await bank.began()
        await rt.pause("payer")
        bank.release.set()
        new = await rt.start("payer", ["new"])
        await rt.tenant("other").run("payer", ["other tenant"])
        assert (await held(under_way)).reason.endswith("; to go on: perdure unpause payer")
        await held(new)
        assert bank.paid == ["slow", "other tenant"]
        assert [(each.tenant, each.agent) for each in await rt.pauses()] == [("default", "payer")]
        assert [await rt.unpause("payer"), await rt.unpause("payer"), await rt.pauses()] == [True, False, []]
        await asyncio.gather(under_way.result(), new.result())
        assert (sorted(bank.paid[2:]), await under_way.unread()) == (["new", "second"], [])


async def test_a_pause_holds_the_runs_beneath_and_pauses_add_up(connect, bank):
    async with connect(*bank.agents) as rt:
        run = await rt.start("boss", ["slow", "second"])
        await bank.began()
        await rt.pause("boss")
        bank.release.set()
        await reaches(run, "waiting", "(payer) waits for an unpause, as the agent boss is paused")
        await rt.run("payer", ["on its own"])
        await rt.pause()
        await rt.pause(all_tenants=True)
        elsewhere = await rt.tenant("new").start("payer", ["elsewhere"])
        await held(elsewhere, "every agent")
        assert len(await rt.pauses()) == 3
        assert [(each.tenant, each.agent) for each in await rt.tenant("new").pauses()] == [(None, None)]
        for lift in (rt.unpause("boss"), rt.unpause(all_tenants=True)):
            await lift
            await settle(rt)
        assert bank.paid == ["slow", "on its own", "elsewhere"]
        await rt.unpause()
        await run.result()


async def test_a_conversation_that_was_handed_to_a_paused_agent_stops(connect):
    model = ScriptedModel([call("transfer_to_expert"), "One.", "Two."])
    expert = Agent("expert", model=model)
    front = Agent("front", model=model, handoffs=[expert])
    async with connect(front) as rt:
        for answer in ("One.", "Two."):
            await rt.pause(expert)
            run = await rt.start(front, "Help.", thread="t")
            await held(run, "the agent expert")
            await rt.unpause(expert)
            assert await run.result() == answer


async def test_a_cancel_works_and_only_a_clean_ups_effects_wait(connect, bank):
    async with connect(*bank.agents) as rt:
        tree = await rt.start("boss", ["slow", "second"])
        tidy, forced = [await rt.start("tidy") for _ in range(2)]
        await bank.began()
        for run in (tidy, forced):
            await reaches(run, "waiting")
        await rt.pause()
        bank.release.set()
        new = await rt.start("payer", ["new"])
        await settle(rt)
        for run in (tree, new, tidy, forced):
            await run.cancel(force=run is forced)
        await settle(rt)
        assert [each.id for each in await rt.runs() if each.status != "cancelled"] == [tidy.id]
        await held(tidy, "every agent")
        assert bank.paid == ["slow"]
        await rt.unpause()
        await reaches(tidy, "cancelled")
        assert bank.paid == ["slow", "refund"]


async def test_a_backlog_is_left_alone_even_by_a_new_worker_and_goes_on_in_order(
    connect, bank, clock, monkeypatch
):
    monkeypatch.setattr(pausing, "PAGE", 4)
    async with connect(*bank.agents, clock=clock) as rt:
        await rt.pause(bank.payer)
        for number in range(10):
            await rt.start("payer", [str(number)])
            await clock.advance(1)
        await settle(rt)
        parked = await rt._store.runs.find("default", limit=100)
    async with connect(*bank.agents, clock=clock, concurrency=1) as rt:
        await clock.advance(3600)
        await settle(rt)
        assert await rt._store.runs.find("default", limit=100) == parked
        await rt.unpause("payer")
        await settle(rt)
    assert bank.paid == [str(number) for number in range(10)]


async def test_a_worker_finishes_an_unpause_whose_client_has_died(bank, clock, monkeypatch):
    async with perdure.connect("memory://", agents=bank.agents, clock=clock) as rt:
        await rt.pause("payer")
        run = await rt.start("payer", ["one"])
        await settle(rt)
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(pausing, "_held", None)
            await rt.unpause("payer")
        await clock.advance(11)
        await run.result()
        await settle(rt)
        assert (await pauses.Record.read(rt._store)).slip.due is None


async def test_a_pause_that_comes_while_an_intent_is_committed_withdraws_it(bank):
    async def meanwhile(commits, commit):
        if not paused and any(entry.kind == "tool.started" for each in commits for entry in each.events):
            paused.append(await rt.pause("payer"))
        return await commit(commits)

    paused = []
    async with perdure.connect(Troubled(meanwhile), agents=bank.agents) as rt:
        run = await rt.start("payer", ["one"])
        await held(run)
        assert bank.paid == []
        await rt.unpause("payer")
        await run.result()
        assert bank.paid == ["one"]


async def test_an_unpause_that_comes_while_a_run_is_parked_is_not_lost(bank):
    async def meanwhile(commits, commit):
        if any(each.next and "unpause" in each.next.reason for each in commits):
            async with perdure.connect(backend, worker=False) as other:
                await other.unpause("payer")
        return await commit(commits)

    async with perdure.connect(backend := Troubled(meanwhile), agents=bank.agents) as rt:
        await rt.pause("payer")
        await rt.run("payer", ["one"])


async def test_who_may_pause_what(connect, bank, monkeypatch):
    async with connect(*bank.agents) as rt:
        user = rt.via("http", caller=Caller("alice"))
        customer = rt.tenant("shop").via("http", caller=Caller("bob", "owner"))
        await customer.pause("boss")
        await rt.tenant("shop").pause()
        for refused in (user.pause(), user.unpause(), user.pauses(), customer.unpause()):
            with pytest.raises(NotAllowed):
                await refused
        for method in (customer.pause, customer.unpause, rt.tenant("default").pauses):
            with pytest.raises(NotAllowed, match="all_tenants"):
                await method(all_tenants=True)
        with pytest.raises(InvalidInput, match="Check the name"):
            await rt.pause("payr")
        monkeypatch.setattr(pausing, "MAX_PAUSES_OF_A_TENANT", 2)
        with pytest.raises(InvalidInput, match="the most"):
            await customer.pause("payer")
        assert await customer.unpause("boss")
        assert [(each.tenant, each.agent) for each in await rt.pauses(all_tenants=True)] == [("shop", None)]
