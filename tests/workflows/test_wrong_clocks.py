"""Every process goes by the database's clock, so a wrong one ends no wait early and silences nothing."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import perdure
from perdure import Approval, Context, tool, workflow
from perdure.capabilities import Cron
from perdure.fabric.storage import database_clock
from perdure.fabric.workers import maintenance, worker
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.infrastructure.wiring.clock import SystemClock
from perdure.testing import ManualClock, settle
from tests.capabilities.obedient import obedient, order
from tests.engine.test_quiet import Bank
from tests.support.waiting import eventually

YEARS = timedelta(days=3000)
SECONDLY, YEARLY = "* * * * * *", "0 0 1 1 *"
either_way = pytest.mark.parametrize("error", [YEARS, -YEARS], ids=["ahead", "behind"])


class Wrong(SystemClock):
    def __init__(self, error):
        self.set(error)

    def set(self, error):
        self._error = error.total_seconds()

    def now(self):
        return time.time() + self._error

    def call_at(self, when, callback):
        return super().call_at(when - self._error, callback)


@pytest.fixture(autouse=True)
def quick_upkeep(monkeypatch):
    monkeypatch.setattr(worker, "UPKEEP", 0.02)


@workflow
async def job(ctx: Context) -> None: ...


def now():
    return datetime.now(UTC)


def new_year():
    return datetime(now().year + 1, 1, 1, tzinfo=UTC)


async def next_times(rt):
    return [each.next_at for each in await rt.schedules()]


async def come_back(rt, expected):
    async def are_back():
        return await next_times(rt) == expected

    await eventually(are_back)


@either_way
async def test_a_worker_with_a_wrong_clock_starts_what_is_due_and_no_more(connect, error):
    async with connect(worker=False) as client:
        await client.schedule("often", job, cron=SECONDLY)
        await client.schedule("seldom", job, cron=YEARLY)
        async with connect(job, clock=Wrong(error)):
            run = (await eventually(client.runs))[-1]
        often, seldom = await next_times(client)
        due = datetime.fromisoformat(run.id.removeprefix("often@"))
        assert all(abs(each - now()) < timedelta(hours=1) for each in (due, run.created_at, often))
        assert seldom == new_year()


@either_way
async def test_a_client_with_a_wrong_clock_stores_the_right_time(connect, error):
    async with connect(worker=False, clock=Wrong(error)) as client:
        await client.schedule("seldom", job, cron=YEARLY)
        assert await next_times(client) == [new_year()]


@either_way
async def test_an_agent_on_a_worker_with_a_wrong_clock_plans_by_the_right_time(error):
    agent = obedient(Cron())
    async with perdure.connect("memory://", agents=[agent], clock=Wrong(error)) as rt:
        await rt.run(agent, order("schedule_add", name="check", prompt="Look", in_seconds=86_400))
        [planned] = await next_times(rt)
        assert abs(planned - now() - timedelta(days=1)) < timedelta(hours=1)


@pytest.mark.parametrize(
    "settings", [{}, {"encryption_key": "0123456789abcdef" * 4}], ids=["plain", "sealed"]
)
async def test_a_worker_brings_back_the_schedules_that_were_put_off(connect, monkeypatch, settings):
    monkeypatch.setattr(maintenance, "PAGE", 2)
    # This stores what the last release did under a clock that was ahead.
    async with connect(worker=False, clock=ManualClock(now() + YEARS), settings=settings) as ahead:
        for name in "abc":
            await ahead.tenant("shop").schedule(name, job, cron=YEARLY, catch_up=True)
    async with connect(job, settings=settings) as rt:
        await come_back(rt.tenant("shop"), [new_year()] * 3)
        await settle(rt)
        assert await rt.tenants() == []


async def test_declaring_a_schedule_again_brings_it_back(connect):
    async with connect(worker=False, clock=ManualClock(now() + YEARS)) as ahead, connect(worker=False) as rt:
        for each in (ahead, rt):
            await each.schedule("seldom", job, cron=YEARLY)
        assert await next_times(rt) == [new_year()]


async def test_schedules_come_back_when_the_databases_own_clock_is_put_right(monkeypatch):
    monkeypatch.setattr(database_clock, "FRESH", 0)
    backend, agent = InMemoryBackend(), obedient(Cron())
    async with perdure.connect(backend, agents=[job, agent]) as rt:
        await rt.schedule("seldom", job, cron=YEARLY)

        async def ahead():
            return Wrong(YEARS).now()

        with monkeypatch.context() as patch:
            patch.setattr(backend.register, "now", ahead)
            await settle(rt)
            assert (await next_times(rt))[0] > now() + YEARS
        # A single run that is far off is no mistake.
        far = datetime(now().year + 5, 1, 1, tzinfo=UTC)
        await rt.run(agent, order("schedule_add", name="far", prompt="Look", at=far.isoformat()))
        await come_back(rt, [new_year(), far])


async def test_a_backend_that_tells_no_time_goes_by_the_workers_clock():
    backend = InMemoryBackend()
    backend.register.now = backend.register.upcoming = None
    async with perdure.connect(backend, agents=[job], clock=Wrong(YEARS)) as rt:
        await rt.schedule("seldom", job, cron=YEARLY)
        assert (await next_times(rt))[0] > now() + YEARS


async def test_a_worker_whose_clock_is_ahead_prunes_nothing_early():
    backend = InMemoryBackend()
    async with perdure.connect(backend, agents=[job]) as rt:
        await rt.run(job, id="recent")
    async with perdure.connect(backend, agents=[job], clock=Wrong(YEARS), settings={"retention": "1h"}) as rt:
        await settle(rt)
        assert [each.id for each in await rt.runs()] == ["recent"]


@pytest.mark.parametrize(("first", "second"), [(-YEARS, timedelta()), (timedelta(), YEARS)])
async def test_a_wrong_clock_does_not_cut_the_quiet_time_short(connect, first, second):
    bank = Bank()
    agent = bank.teller(bank.time_out_once, quiet=3600)
    async with connect(agent, clock=Wrong(first)) as rt:
        await rt.start(agent, "go", id="r")
        await settle(rt)
    async with connect(agent, clock=Wrong(second)) as rt:
        await settle(rt)
        assert ((await (await rt.get("r")).state()).status, len(bank.sent)) == ("waiting", 1)


@tool(approval=Approval(timeout=3600))
async def pay() -> str:
    return "paid"


@workflow
async def payout(ctx: Context) -> str:
    return await ctx.call(pay)


@either_way
@pytest.mark.parametrize("is_set_later", [False, True])
async def test_a_wrong_clock_does_not_expire_an_approval(connect, error, is_set_later):
    clock = Wrong(timedelta() if is_set_later else error)
    async with connect(payout, clock=clock) as rt, connect(worker=False, clock=Wrong(YEARS)) as client:
        run = await rt.start(payout)
        [request] = (await run.wait()).requests
        clock.set(error)
        await settle(rt)
        assert abs(request.expires_at - now() - timedelta(hours=1)) < timedelta(minutes=30)
        await client.approve(request.id)
        assert await run.result() == "paid"


@either_way
async def test_a_timer_fires_on_a_worker_with_a_wrong_clock(connect, error):
    @workflow
    async def nap(ctx: Context) -> datetime:
        await ctx.sleep(0.01)
        return ctx.now()

    async with connect(nap, clock=Wrong(error)) as rt:
        assert abs(await rt.run(nap) - now()) < timedelta(hours=1)
