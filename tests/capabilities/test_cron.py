import json
from datetime import UTC, datetime

import pytest

import perdure
from perdure import Budget, Caller, Context, InvalidInput, Middleware, workflow
from perdure.capabilities import Cron
from perdure.testing import ManualClock, settle
from tests.capabilities.obedient import Twice, obedient, order


def add(name="check", **when):
    return order("schedule_add", name=name, prompt="Look again", **when)


class Starts(Middleware):
    def __init__(self):
        self.due = []

    async def on_start(self, meta, input):
        if "is due" in str(input):
            self.due.append(meta)


@pytest.fixture
def starts():
    return Starts()


@pytest.fixture
def agent(starts):
    return obedient(Cron(limit=2), middleware=[starts])


@pytest.fixture
async def rt(agent, clock):
    async with perdure.connect("memory://", agents=[agent], clock=clock) as rt:
        yield rt


async def wait(rt, clock, seconds):
    await clock.advance(seconds)
    await settle(rt)


async def test_a_single_run_outlives_its_worker_and_comes_once_as_its_caller(connect, agent, starts):
    clock, caller = ManualClock(), Caller("customer")
    async with connect(agent, clock=clock) as rt:
        await rt.tenant("shop").run(agent, add(in_seconds=600), thread="t", caller=caller, metadata={"a": 1})
    async with connect(agent, clock=clock) as rt:
        await wait(rt, clock, 599)
        assert not starts.due
        for _ in range(2):
            await wait(rt, clock, 1000)
        [meta] = starts.due
        assert (meta.tenant, meta.thread, meta.caller, meta.metadata) == ("shop", "t", caller, {"a": 1})
        assert (await rt.tenant("shop").history(agent, "t"))[-2].text.endswith("Look again")
        assert await rt.tenant("shop").schedules() == []


async def test_recurring_work_keeps_its_budget_and_goes_on_until_removed(rt, agent, clock, starts):
    await rt.run(agent, add(cron="*/5 * * * *"), thread="t", budget=Budget(steps=7))
    for _ in range(3):
        await wait(rt, clock, 300)
    first = await anext((await rt.get(starts.due[0].run_id)).events())
    assert first.data["budget"]["steps"] == 7
    assert await rt.run(agent, order("schedule_remove", name="check"), thread="t") == "Removed."
    await wait(rt, clock, 3000)
    assert len(starts.due) == 3


@pytest.mark.parametrize("pause", [200, 700])
async def test_a_repeated_call_schedules_one_run_at_the_first_time(clock, starts, pause):
    agent = obedient(Cron(), middleware=[starts, Twice(lambda: clock.advance(pause))])
    async with perdure.connect("memory://", agents=[agent], clock=clock) as rt:
        await rt.run(agent, add(in_seconds=600), thread="t")
        for seconds in (400, 5000):
            await wait(rt, clock, seconds)
            assert len(starts.due) == 1


async def test_a_thread_reaches_only_its_own_schedules(rt, agent):
    await rt.schedule("check", agent, "report", cron="@daily", thread="t")
    await rt.run(agent, add(cron="@daily"), thread="t2")
    assert json.loads(await rt.run(agent, order("schedule_list"), thread="t"))["schedules"] == []
    for each in await rt.schedules():
        assert "no schedule" in await rt.run(agent, order("schedule_remove", name=each.name), thread="t")
    await rt.run(agent, add(cron="@daily"), thread="t")
    every = await rt.schedules()
    assert len(every) == 3
    with pytest.raises(InvalidInput, match="agents' own"):
        await rt.schedule(every[-1].name, agent, "report", cron="@daily")


async def test_less_trust_cannot_change_a_schedule(rt, agent):
    await rt.run(agent, add(cron="@daily"), thread="t")
    for attempt in (add(cron="@hourly"), order("schedule_remove", name="check")):
        assert "more trust" in await rt.run(agent, attempt, thread="t", caller=Caller("customer"))
    assert [each.cron for each in await rt.schedules()] == ["@daily"]


async def test_parallel_calls_keep_to_the_limit(connect, agent):
    async with connect(agent) as rt:
        calls = [json.loads(add(name, cron="@yearly"))[0] for name in "abcde"]
        assert (await rt.run(agent, json.dumps(calls))).count("only 2 schedules") == 3
        assert len(await rt.schedules()) == 2


@pytest.mark.parametrize(
    ("when", "error"),
    [
        ({"cron": "* * * * *"}, "too often"),
        ({"cron": "0,1 9 * * *"}, "too often"),
        ({"cron": "daily"}, "no cron line"),
        ({"in_seconds": 10}, "too soon"),
        ({"at": "1999-01-01T00:00"}, "too soon"),
        ({"at": "9999-12-31T23:59"}, "100 years"),
        ({"cron": "@daily", "tz": "Mars"}, "time zone"),
        ({"cron": "@daily", "in_seconds": 600}, "exactly one"),
        ({}, "exactly one"),
    ],
)
async def test_a_bad_time_is_explained(rt, agent, when, error):
    assert error in await rt.run(agent, add(**when))
    assert await rt.schedules() == []


async def test_a_local_time_is_read_in_its_zone(rt, agent):
    await rt.run(agent, add(at="2060-01-05T09:00", tz="Asia/Tokyo"))
    assert [each.next_at.isoformat() for each in await rt.schedules()] == ["2060-01-05T00:00:00+00:00"]


async def test_pruning_spares_a_thread_with_a_schedule_and_deleting_removes_it(rt, agent, clock):
    await rt.run(agent, add(in_seconds=9000), thread="t")
    await wait(rt, clock, 100)
    assert await rt.prune(older_than=1) == 0
    assert await rt.delete(agent, "t") == 1
    assert await rt.schedules() == []


async def test_a_child_cannot_schedule(agent):
    @workflow
    async def lead(ctx: Context) -> str:
        return await ctx.call(agent, add(cron="@daily"))

    async with perdure.connect("memory://", agents=[agent, lead]) as rt:
        assert "child run cannot" in await rt.run(lead)


async def test_a_distant_time_that_follows_another_too_soon_is_skipped(agent):
    clock = ManualClock(datetime(2030, 1, 1, tzinfo=UTC))
    async with perdure.connect("memory://", agents=[agent], clock=clock) as rt:
        await rt.run(agent, add(cron="0,10,20,30,40,59 0-22/2,23 * * *"))
        await wait(rt, clock, 23 * 3600 - 60)
        assert [f"{each.next_at:%H:%M}" for each in await rt.schedules()] == ["23:10"]


async def test_a_detached_run_cannot_schedule_its_way_out_of_a_budget(agent):
    @workflow(budget=Budget(tokens=100_000))
    async def lead(ctx: Context) -> str:
        return (await ctx.start(agent, add(cron="@daily"), detach=True)).id

    async with perdure.connect("memory://", agents=[agent, lead]) as rt:
        assert "child run cannot" in await (await rt.get(await rt.run(lead))).result()
