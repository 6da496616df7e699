"""Rates, queues and spending caps. Run as a module, it is one of several competing processes."""

import asyncio
import json
import math
import sys
from datetime import UTC, datetime

import pytest

import perdure
from perdure import Agent, Caller, ConfigError, Refused, RunFailed, ThreadBusy, Usage
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel import Unavailable
from perdure.testing import FunctionModel, ManualClock, ScriptedModel, call
from tests.governance import logic
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, logged, reaches

USED = Usage(60, 40, cost=0.1)

USER = Caller("user")


@perdure.tool(effect="read")
def look() -> str:
    """Look."""
    return "seen"


brief = Agent("brief", model=FunctionModel(lambda messages: "done", usage=USED))
long = Agent("long", model=ScriptedModel([call("look"), call("look"), "done"], usage=USED), tools=[look])


@perdure.workflow
async def parent(ctx, _: str) -> list[str]:
    return [await ctx.call(brief, "one"), await ctx.call(brief, "two")]


@pytest.fixture
def clock():
    return ManualClock(datetime(2028, 2, 28, 22, 30, tzinfo=UTC))


@pytest.fixture
def limited(connect, clock):
    return lambda *agents, **limits: connect(
        *agents, worker=bool(agents), clock=clock, settings={"limits": limits}
    )


async def refused(attempt, limit):
    with pytest.raises(Refused, match=limit) as caught:
        await attempt
    assert caught.value.limit == limit
    return caught.value.retry_after


async def admitted(attempts):
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert not [each for each in outcomes if isinstance(each, Exception) and not isinstance(each, Refused)]
    return sum(not isinstance(each, Refused) for each in outcomes)


@logic
async def test_default_limits_hold_only_for_network_callers(limited):
    async with limited() as rt:
        assert await admitted(rt.via("http").start("a", thread="t", caller=USER) for _ in range(110)) == 100
        assert await admitted(rt.start("a", thread="t") for _ in range(10)) == 10
        await refused(rt.via("http").start("a", thread="t", caller=USER), "runs_per_thread")


async def test_without_limits_a_run_in_process_never_uses_the_meter():
    async with open_backend("memory://") as backend:
        backend.meter = object()
        async with perdure.connect(backend, agents=[long]) as rt:
            assert await rt.run(long, "go") == "done"


async def test_a_refusal_stores_nothing_uses_nothing_and_says_when_to_retry(limited, clock):
    rates = {"caller_per_minute": 1, "transport_per_minute": 2, "tenant_per_minute": 3}
    async with limited(network=rates) as rt:
        http, a, b, c, d = rt.via("http"), *map(Caller, "abcd")
        await http.start("a", id="first", caller=a)
        await clock.advance(20)
        assert await refused(http.start("a", caller=a), "caller_per_minute") == 40
        assert (await http.start("a", id="first", caller=a)).id == "first"
        await http.start("a", caller=b)
        await refused(http.start("a", caller=c), "transport_per_minute")
        await rt.via("telegram").start("a", caller=c)
        await refused(rt.via("telegram").publish("news", 1, caller=d), "tenant_per_minute")
        assert len(await rt.runs()) == 3
        await http.tenant("other").start("a", caller=a)
        await refused(http.tenant("other").start("a", caller=a), "caller_per_minute")
        await clock.advance(40)
        await http.start("a", caller=a)


@logic
async def test_a_start_that_fails_gives_its_allowance_back(limited):
    async with limited(local={"caller_per_minute": 2}) as rt:
        await rt.start("a", thread="t")
        with pytest.raises(ThreadBusy):
            await rt.start("a", thread="t", busy="reject")
        await rt.start("a")
        await refused(rt.start("a"), "caller_per_minute")


@logic
async def test_a_tenant_and_a_transport_override_only_what_they_name(limited):
    async with limited(
        network={"caller_per_minute": 1, "tenant_per_minute": 4},
        transports={"telegram": {"caller_per_minute": 2}},
        tenants={"big": {"network": {"caller_per_minute": math.inf}}},
    ) as rt:
        for tenant, transport, count in [("a", "http", 1), ("b", "telegram", 2), ("big", "http", 4)]:
            assert (
                await admitted(rt.tenant(tenant).via(transport).start("a", caller=USER) for _ in range(6))
                == count
            )


async def test_a_full_queue_has_room_again_when_a_run_ends(limited):
    async with limited(local={"runs_per_thread": 2, "runs_per_tenant": 3}) as rt:
        first = await rt.start("a", thread="t")
        await rt.start("a", thread="t", delay=60)
        assert await refused(rt.start("a", thread="t"), "runs_per_thread") > 0
        await rt.start("a")
        await refused(rt.start("a"), "runs_per_tenant")
        await first.cancel()
        await rt.start("a", thread="t")


@logic
@pytest.mark.slow
async def test_a_long_queue_is_bounded_by_a_recent_count(limited, clock):
    async with limited(network={"runs_per_tenant": 1002}) as rt:
        runs = [await rt.start("a") for _ in range(1000)]
        for _ in range(2):
            await rt.via("http").start("a", caller=USER)
        wait = await refused(rt.via("http").start("a", caller=USER), "runs_per_tenant")
        await runs[0].cancel()
        await clock.advance(wait)
        await rt.via("http").start("a", caller=USER)


async def test_unread_signals_and_steering_share_a_bound_that_spares_repeats_and_cancels(limited):
    async with limited(network={"unread_per_run": 2}) as rt:
        http = rt.via("http")
        run = await http.start("a", "go", thread="t", caller=USER)
        for _ in range(2):
            await run.signal("s", id="one")
            await http.start("a", "left", thread="t", busy="steer", id="two", caller=USER)
        await refused((await http.get(run.id)).signal("s"), "unread_per_run")
        await refused(http.start("a", "right", thread="t", busy="steer", caller=USER), "unread_per_run")
        assert len(await run.unread()) == 2
        await run.cancel()
        await reaches(run, "cancelled")


@logic
@pytest.mark.parametrize(
    ("limit", "cap", "hours"),
    [("tokens_per_hour", 1000, 0.5), ("cost_per_day", 1, 1.5), ("cost_per_month", 1, 25.5)],
)
async def test_a_spent_cap_refuses_starts_until_the_next_period(limited, clock, limit, cap, hours):
    async with limited(brief, **{limit: cap}) as rt:
        for n in range(10):
            await rt.run(brief, "go", id=str(n))
        assert await refused(rt.start(brief, "go"), limit) == hours * 3600
        assert await rt.run(brief, "go", id="0") == await rt.tenant("other").run(brief, "go") == "done"
        await clock.advance(hours * 3600)
        assert await rt.run(brief, "go") == "done"


async def test_a_run_waits_at_a_spent_cap_for_the_next_period_or_a_higher_cap(limited, clock):
    async with limited(long, tokens_per_hour=100) as rt:
        run = await rt.start(long, "go")
        assert "tokens_per_hour = 100" in (await reaches(run, "waiting", "02-28T23:00")).reason
    async with limited(long, tokens_per_hour=100) as rt:
        run = await rt.get(run.id)
        await clock.advance(1800)
        assert (await reaches(run, "waiting", "02-29T00:00")).usage.tokens == 200
        assert len(await logged(run, "timer.started")) == 2
    async with limited(long, tokens_per_hour=200) as rt:
        assert await asyncio.wait_for((await rt.get(run.id)).result(), 30) == "done"


@logic
async def test_children_and_scheduled_runs_are_charged_and_held(limited, clock):
    async with limited(parent, brief, cost_per_day=0.1) as rt:
        await rt.schedule("s", brief, "go", cron="31 22 28 2 *")
        run = await rt.start(parent, "go")

        async def held(count):
            return sum("cost_per_day" in each.reason for each in await rt.runs(agent=brief)) == count

        await eventually(lambda: held(1))
        await clock.advance(60)
        await eventually(lambda: held(2))
        await run.cancel()
        await reaches(run, "cancelled")
        await clock.advance(5400)
        assert await (await rt.get("s@2028-02-28T22:31:00Z")).result() == "done"
        await refused(rt.start(brief, "go"), "cost_per_day")


@logic
async def test_an_unpriced_model_fails_under_a_cost_cap_only(limited):
    free = Agent("free", model=ScriptedModel(["done"], usage=Usage(1, 1, cost=None)))
    async with limited(free, tokens_per_day=9, tenants={"paying": {"cost_per_day": 9}}) as rt:
        assert await rt.run(free, "go") == "done"
        with pytest.raises(RunFailed, match=r"unpriced.*tenant paying"):
            await rt.tenant("paying").run(free, "go")


async def test_a_charge_whose_reply_is_lost_counts_once(clock):
    async with open_backend("memory://") as backend:
        add, seen = backend.meter.add, set()

        async def lossy(tenant, charges, now):
            excess = await add(tenant, charges, now)
            if charges[0] not in seen:
                seen.add(charges[0])
                raise Unavailable("The reply was lost.")
            return excess

        backend.meter.add = lossy
        limits = {"tokens_per_day": 200, "local": {"caller_per_minute": 2}}
        async with perdure.connect(backend, agents=[brief], clock=clock, settings={"limits": limits}) as rt:
            assert [await rt.run(brief, "go") for _ in range(2)] == ["done", "done"]
            await refused(rt.start(brief, "go"), "tokens_per_day")


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ('{"cost_per_dya": 1}', "limits.cost_per_dya from PERDURE_LIMITS. Did you mean cost_per_day"),
        ('{"tenants": {"a": {"local": {"run_per_thread": 1}}}}', "Did you mean runs_per_thread"),
        ('{"network": {"caller_per_minute": 1.5}}', "limits.network.caller_per_minute .*whole number"),
        ('{"cost_per_day": NaN}', "limits.cost_per_day"),
        ("ten", "PERDURE_LIMITS is wrong"),
    ],
)
async def test_a_wrong_limit_is_named(monkeypatch, limits, words):
    monkeypatch.setenv("PERDURE_LIMITS", limits)
    with pytest.raises(ConfigError, match=words):
        async with perdure.connect("memory://"):
            pass


SHARED = {
    "rate": {"network": {"caller_per_minute": 7}},
    "queue": {"network": {"runs_per_thread": 7}},
    "cap": {"tokens_per_month": 600},
}


def sharing(database, *agents):
    settings = {"limits": {"tenants": SHARED}, "poll": 0.05}
    clock = ManualClock(datetime(2028, 1, 1, tzinfo=UTC))
    return perdure.connect(**database, agents=agents, worker=bool(agents), clock=clock, settings=settings)


async def compete(database):
    async with sharing(database, brief) as rt, sharing(database) as client:
        print("ready", flush=True)
        await asyncio.to_thread(input)
        for tenant in ("rate", "queue"):
            await admitted(
                client.tenant(tenant).via("http").start("a", thread="t", caller=USER) for _ in range(10)
            )
        for _ in range(2):
            await rt.tenant("cap").run(brief, "go")


@pytest.mark.slow
async def test_limits_hold_across_processes(database):
    command, pipe = [sys.executable, "-m", __name__, json.dumps(database)], asyncio.subprocess.PIPE
    async with sharing(database) as rt:
        rivals = [
            await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=pipe, stdout=pipe)
            for _ in range(3)
        ]
        try:
            async with asyncio.timeout(90):
                assert [await each.stdout.readline() for each in rivals] == [b"ready\n"] * 3
                await asyncio.gather(*(each.communicate(b"go\n") for each in rivals))
        finally:
            for each in rivals:
                if each.returncode is None:
                    each.kill()
        assert [each.returncode for each in rivals] == [0] * 3
        assert len(await rt.tenant("rate").runs()) == 7
        # A start that is being stored counts twice for a moment, so the burst may leave places free.
        queue = rt.tenant("queue").via("http")
        for _ in range(7):
            await admitted([queue.start("a", thread="t", caller=USER)])
        assert len(await queue.runs()) == 7
        await refused(rt.tenant("cap").start(brief, "go"), "tokens_per_month")


if __name__ == "__main__":
    asyncio.run(compete(json.loads(sys.argv[1])))
