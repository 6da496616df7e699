"""Recurring and delayed runs."""

import asyncio
from datetime import datetime

import pytest

import perdure
from perdure import Context, InvalidInput, workflow
from perdure.testing import ManualClock, settle
from tests.support.waiting import eventually


@pytest.fixture(params=["memory-kept", "sqlite-replayed"])
def mode(request):
    return request.param.split("-")


@pytest.fixture
def clock():
    return ManualClock(datetime.fromisoformat("2030-01-01T00:00:30Z"))


@workflow
async def job(ctx: Context, wait: bool = False) -> None:
    if wait:
        await ctx.receive("go")


async def pass_time(clock, rt, *steps):
    for step in steps:
        await clock.advance(step)
        await settle(rt)


async def times(rt):
    return [each[-9:-4] for each in sorted(run.id for run in await rt.runs())]


async def test_three_workers_start_one_run_for_each_time(connect, clock):
    async with connect(job, clock=clock) as a, connect(job, clock=clock) as b, connect(job, clock=clock) as c:
        await asyncio.gather(*(rt.schedule("s", job, cron="* * * * *") for rt in (a, b, c)))
        for _ in range(3):
            await clock.advance(60)
            await asyncio.gather(*map(settle, (a, b, c)))
        assert await times(a) == ["00:01", "00:02", "00:03"]
        other = a.tenant("other")
        assert not (await other.schedules() or await other.runs() or await other.unschedule("s"))


@pytest.mark.parametrize("mode", [("postgres", "kept")], ids="-".join)
async def test_workers_fire_a_schedule_by_real_time(connect):
    async with connect(job) as rt, connect(job):
        await rt.schedule("s", job, cron="* * * * * *")
        assert (await eventually(lambda: rt.runs(status="completed")))[0].id.startswith("s@")


@pytest.mark.parametrize("catch_up, due", [(False, ["03:00"]), (True, ["01:00", "02:00", "03:00"])])
async def test_missed_times_survive_declaring_the_schedule_again(connect, clock, catch_up, due):
    async with connect(worker=False, clock=clock) as client:
        for _ in range(2):
            await client.schedule("s", "job", cron="@hourly", catch_up=catch_up)
            await clock.advance(6000)
    async with connect(job, clock=clock) as rt:
        await settle(rt)
        assert await times(rt) == due


@pytest.mark.parametrize(
    "overlap, steps, statuses",
    [
        ("skip", [60, 60], ["waiting"]),
        ("queue", [60, 60], ["queued", "waiting"]),
        ("allow", [60, 60], ["waiting", "waiting"]),
        ("skip", [120, 60], ["queued", "waiting"]),
    ],
)
async def test_overlap(connect, clock, overlap, steps, statuses):
    async with connect(job, clock=clock) as rt:
        await rt.schedule("s", job, True, cron="* * * * *", overlap=overlap, catch_up=True)
        await pass_time(clock, rt, *steps)
        assert [each.status for each in await rt.runs()] == statuses


async def test_a_time_that_a_busy_thread_refuses_is_not_shown_as_the_last_run(connect, clock):
    async with connect(job, clock=clock) as rt:
        await rt.start(job, True, thread="t")
        await rt.schedule("s", job, cron="* * * * *", thread="t", busy="reject")
        await pass_time(clock, rt, 60)
        assert (await rt.schedules())[0].last_run_id is None and len(await rt.runs()) == 1


async def test_a_schedule_is_replaced_and_removed_by_name(connect, clock):
    async with connect(job, clock=clock) as rt:
        await rt.schedule("s", job, True, cron="* * * * *")
        await rt.schedule("s", job, False, cron="2 * * * *")
        await pass_time(clock, rt, 60, 60)
        [only] = await rt.schedules()
        assert (only.input, only.last_run_id) == (False, "s@2030-01-01T00:02:00Z")
        assert only.next_at == datetime.fromisoformat("2030-01-01T01:02Z")
        assert await rt.unschedule("s")
        await pass_time(clock, rt, 3600)
        assert await times(rt) == ["00:02"]


@pytest.mark.parametrize("mode", [("memory", "kept")], ids="-".join)
@pytest.mark.parametrize("steps", [[600] * 18, [10_800]], ids=["live", "missed"])
@pytest.mark.parametrize(
    "tz, start, cron, utc",
    [
        ("America/New_York", "2030-03-10T05:45Z", "30 2 * * *", ["07:00"]),
        ("America/New_York", "2030-03-10T05:45Z", "0,30 2,3 * * *", ["07:00", "07:30"]),
        ("America/New_York", "2030-03-10T05:45Z", "30 * * * *", ["06:30", "07:30", "08:30"]),
        ("America/New_York", "2030-11-03T04:45Z", "30 1 * * *", ["05:30"]),
        ("America/New_York", "2030-11-03T04:45Z", "30 * * * *", ["05:30", "06:30", "07:30"]),
        ("Australia/Lord_Howe", "2030-10-05T14:05Z", "15 2 * * *", ["15:30"]),
        ("Australia/Lord_Howe", "2030-10-05T14:05Z", "0 * * * *", ["14:30", "16:00", "17:00"]),
        ("Australia/Lord_Howe", "2030-10-05T14:05Z", "45 * * * *", ["14:15", "15:15", "15:45", "16:45"]),
        ("Australia/Lord_Howe", "2030-04-06T13:35Z", "45 1 * * *", ["14:45"]),
        ("Australia/Lord_Howe", "2030-04-06T13:35Z", "45 * * * *", ["13:45", "14:45", "15:15", "16:15"]),
        ("Australia/Lord_Howe", "2030-04-06T13:35Z", "0 * * * *", ["14:00", "15:30", "16:30"]),
    ],
)
async def test_clock_changes(connect, tz, start, cron, utc, steps):
    clock = ManualClock(datetime.fromisoformat(start))
    async with connect(job, clock=clock) as rt:
        await rt.schedule("s", job, cron=cron, tz=tz, catch_up=True)
        await pass_time(clock, rt, *steps)
        assert await times(rt) == utc


async def test_a_bad_schedule_leaves_the_old_one(connect):
    async with connect(job) as rt:
        await rt.schedule("s", job, cron="@daily")
        for bad in [
            *({"cron": each} for each in ("", "daily", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", None, 5)),
            *({"tz": each} for each in ("Mars/Base", "", "America", "../x", None)),
            *({"overlap": "never"}, {"delay": 1}, {"id": "x"}, {"input": "many"}),
        ]:
            with pytest.raises(InvalidInput):
                await rt.schedule("s", job, **{"cron": "@hourly", **bad})
        assert [each.cron for each in await rt.schedules()] == ["@daily"]


async def test_a_signal_does_not_start_a_delayed_run_early(connect, clock):
    async with connect(job, clock=clock) as rt:
        run = await rt.start(job, True, delay=60)
        await run.signal("go")
        await pass_time(clock, rt, 59)
        assert (await run.state()).status == "queued"
        await pass_time(clock, rt, 1)
        assert (await run.state()).status == "completed"


@pytest.mark.parametrize(
    "cron, first",
    [
        ("45 1 * * * *", "2030-01-01T00:01:45Z"),  # seconds come first
        ("0 0 30 2 MON", "2030-02-04T00:00:00Z"),  # either day will do, and February has no 30th
        ("0-0/5 * * * *", "2030-01-01T01:00:00Z"),  # a step stays within its range
    ],
)
async def test_lines_mean_what_they_say(clock, cron, first):
    async with perdure.connect("memory://", agents=[job], clock=clock) as rt:
        await rt.schedule("s", job, cron=cron)
        [schedule] = await rt.schedules()
    assert schedule.next_at == datetime.fromisoformat(first)
