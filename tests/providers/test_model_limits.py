"""`limits.models`: one pace over all workers, and a fair queue in which runs are parked."""

import asyncio
from itertools import pairwise

import pytest

import perdure
from benchmarks import rate_limit
from perdure import Agent, ConfigError, Middleware, Router, Usage
from perdure.infrastructure.providers.resolve import resolve
from perdure.testing import FunctionModel, settle
from tests.support.waiting import logged

NAME = "own:small"


class Counted(FunctionModel):
    """Notes when it is called, and with what."""

    qualified_name = NAME

    def __init__(self, clock, **options):
        super().__init__(self.reply, **options)
        self.clock = clock
        self.times = []
        self.inputs = []

    def reply(self, messages):
        self.times.append(self.clock.now())
        self.inputs.append(messages[0].text)
        return "ok"

    def shortest_gap(self):
        return min(later - earlier for earlier, later in pairwise(self.times))


def limited(**limits):
    return {"limits": {"models": {NAME: limits}}}


def in_memory(model, clock, settings, **options):
    agent = Agent("a", model=model, **options)
    return perdure.connect("memory://", agents=[agent], clock=clock, settings=settings)


async def pass_time(clock, seconds, *runtimes, step=2):
    for seconds_now in [0, *[step] * (seconds // step)]:
        await clock.advance(seconds_now)
        for rt in runtimes:
            await settle(rt)


TEN_SECONDS_APART = limited(requests_per_minute=6)


async def test_workers_share_one_pace_and_waiting_runs_are_parked(connect, clock):
    model = Counted(clock)
    options = {"clock": clock, "settings": TEN_SECONDS_APART | {"keep_parked": 0}}
    async with (
        connect(Agent("a", model=model), **options) as one,
        connect(Agent("b", model=model), **options) as two,
    ):
        runs = [await rt.start(name, "Go.") for rt, name in [(one, "a"), (two, "b")] * 2]
        await pass_time(clock, 0, one, two)
        waiting = [state for run in runs if (state := await run.state()).status == "waiting"]
        assert len(waiting) == 3 and all("requests_per_minute = 6" in each.reason for each in waiting)
        await pass_time(clock, 33, one, two, step=11)
        assert [(await run.state()).status for run in runs] == ["completed"] * 4
        assert not [event for run in runs for event in await logged(run, "model.retrying")]
    assert model.shortest_gap() >= 10


async def test_a_tenant_with_a_batch_shares_equally_with_one_that_comes_later(clock):
    model = Counted(clock)
    async with in_memory(model, clock, TEN_SECONDS_APART) as rt:
        for _ in range(12):
            await rt.tenant("batch").start("a", "batch")
        await pass_time(clock, 14, rt)
        for _ in range(3):
            await rt.tenant("late").start("a", "late")
        await pass_time(clock, 170, rt)
    assert len(model.inputs) == 15 and model.shortest_gap() >= 10
    assert model.inputs[2:8].count("late") == 3 and "batch" in model.inputs[2:5]


async def test_tokens_are_counted_as_the_replies_report_them(clock):
    model = Counted(clock, usage=Usage(100, 900))
    async with in_memory(model, clock, limited(tokens_per_minute=6000)) as rt:
        for _ in range(6):
            await rt.start("a", "Go.")
        await pass_time(clock, 70, rt)
    assert len(model.times) == 6 and model.shortest_gap() >= 10


async def test_runs_that_all_fell_due_while_no_worker_was_up_keep_the_pace(clock):
    model = Counted(clock)
    async with in_memory(model, clock, TEN_SECONDS_APART) as rt:
        runs = [await rt.start("a", "Go.") for _ in range(6)]
        await settle(rt)
        await clock.advance(3600)
        await pass_time(clock, 50, rt)
        assert max([len(await logged(run, "timer.started")) for run in runs]) <= 3
    assert len(model.times) == 6 and model.shortest_gap() >= 10


async def test_cancelled_runs_do_not_keep_their_places(clock):
    model = Counted(clock)
    async with in_memory(model, clock, TEN_SECONDS_APART) as rt:
        runs = [await rt.start("a", "Go.") for _ in range(30)]
        await settle(rt)
        for run in runs[1:]:
            await run.cancel()
        await rt.start("a", "After.")
        await pass_time(clock, 60, rt, step=20)
    assert model.inputs == ["Go.", "After."]


async def test_a_worker_that_starts_without_the_limit_lets_the_waiting_go(connect, clock):
    agent = Agent("a", model=Counted(clock))
    async with connect(agent, clock=clock, settings=TEN_SECONDS_APART) as rt:
        runs = [await rt.start("a", "Go.") for _ in range(3)]
        await settle(rt)
    async with connect(agent, clock=clock, settings=limited(requests_per_minute=float("inf"))) as rt:
        assert [await (await rt.get(run.id)).result() for run in runs] == ["ok"] * 3


async def test_a_router_waits_for_the_model_that_it_chose(clock):
    model = Counted(clock)
    router = Router(model, fallbacks=[FunctionModel(lambda messages: "spare")])
    async with in_memory(router, clock, TEN_SECONDS_APART) as rt:
        runs = [await rt.start("a", "Go.") for _ in range(3)]
        await pass_time(clock, 24, rt)
        assert [await run.result() for run in runs] == ["ok"] * 3
    assert model.shortest_gap() >= 10


async def test_middleware_sees_no_wait_and_each_of_its_requests_counts(clock):
    entered = []

    class Twice(Middleware):
        async def model(self, meta, request, call):
            entered.append(meta.run_id)
            await call(request)
            return await call(request)

    model = Counted(clock)
    async with in_memory(model, clock, TEN_SECONDS_APART, middleware=[Twice()]) as rt:
        runs = [await rt.start("a", "Go.") for _ in range(2)]
        await pass_time(clock, 24, rt)
    assert entered == [run.id for run in runs] and model.times[2] - model.times[1] >= 20


@pytest.mark.parametrize(
    ("models", "said"),
    [
        ({"gpt-5": {"requests_per_minute": 1}}, "provider:name"),
        ({NAME: {"requests_per_minute": 0}}, "requests_per_minute"),
        ({NAME: {"requests_per_hour": 1}}, "requests_per_hour"),
    ],
)
async def test_a_mistake_in_the_limits_is_named(models, said):
    with pytest.raises(ConfigError, match=said):
        async with perdure.connect("memory://", settings={"limits": {"models": models}}):
            pass


async def test_a_name_without_its_provider_is_shown_with_its_line(tmp_path, monkeypatch):
    (tmp_path / "perdure.toml").write_text("lease = 8\n[limits.models.small]\nrequests_per_minute = 1\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=r"limits\.models\.small in perdure\.toml \(line 2\) is wrong"):
        async with perdure.connect("memory://"):
            pass


@pytest.mark.parametrize(
    ("written", "warnings"),
    [("own:smal", 1), ("other:small", 1), ("own:Small", 1), ("own:large", 0), (NAME, 0)],
)
async def test_a_limit_under_a_mistyped_name_is_pointed_out_once(clock, caplog, written, warnings):
    settings = {"limits": {"models": {written: {"requests_per_minute": 6000}}}}
    async with in_memory(Counted(clock), clock, settings) as rt:
        for _ in range(2):
            await rt.run("a", "Go.")
    assert caplog.text.count(f'{NAME} is called with no limit. If limits.models."{written}"') == warnings


async def test_the_limits_can_be_in_perdure_toml(tmp_path, monkeypatch, clock):
    (tmp_path / "perdure.toml").write_text('[limits.models."own:Large-4.1"]\nrequests_per_minute = 1\n')
    monkeypatch.chdir(tmp_path)
    model = Counted(clock)
    model.qualified_name = "own:Large-4.1"
    async with in_memory(model, clock, {}) as rt:
        for _ in range(2):
            await rt.start("a", "Go.")
        await settle(rt)
    assert len(model.times) == 1


def test_a_named_model_is_known_by_the_name_that_it_was_given(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    for name in ("openai:gpt-5", "ollama:qwen3:8b"):
        assert resolve(name).qualified_name == name


@pytest.mark.parametrize("has_limit", [False, True])
@pytest.mark.slow
async def test_a_batch_on_two_workers_gets_through_a_rate_limit(tmp_path, has_limit):
    """A small `benchmarks.rate_limit`. Its limit is half the provider's, to leave room for a busy machine."""
    database = f"sqlite:///{tmp_path}/runs.db"
    settings = rate_limit.with_limit(25) if has_limit else {}
    async with (
        rate_limit.limited_provider(50) as provider,
        rate_limit.worker(database, provider.url, settings) as one,
        rate_limit.worker(database, provider.url, settings),
    ):
        runs = await asyncio.gather(*(one.start(rate_limit.AGENT, "Go.") for _ in range(120)))
        assert [await run.result() for run in runs] == ["Done."] * 120
    assert provider.served == 120
    assert not (has_limit and provider.refused)
