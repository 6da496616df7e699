"""A provider's outage costs time and no run, and the workers of a database share what they learn of it."""

import socket
from contextlib import aclosing

import pytest

import perdure
from perdure import Agent, ModelError, Retry, Router, RunFailed
from perdure.serving.cli import timeline
from perdure.testing import FunctionModel, ManualClock, settle
from tests.providers.wires import CHAT, KEY, WIRES, model_for
from tests.support.model_server import Status, Stream, model_server
from tests.support.waiting import logged


class Outage:
    """A model that fails with `code` until that is None."""

    def __init__(self, clock, code, **details):
        self.clock = clock
        self.code = code
        self.details = details
        self.tries = []

    def agent(self, **options):
        return Agent("a", model=FunctionModel(self.reply), **options)

    def reply(self, messages):
        self.tries.append(self.clock.now())
        if self.code:
            raise ModelError("It is a bad day.", self.code, retryable=True, **self.details)
        return "ok"


async def pass_time(rt, clock, seconds, step=60):
    await settle(rt)
    for _ in range(seconds // step):
        await clock.advance(step)
        await settle(rt)


async def status(run):
    return (await run.state()).status


@pytest.mark.parametrize(("code", "seconds"), [("model_unavailable", 600), ("rate_limited", 3600)])
async def test_an_outage_is_waited_out_for_its_time_and_a_resume_begins_that_again(
    clock, caplog, code, seconds
):
    outage = Outage(clock, code)
    async with perdure.connect("memory://", agents=[outage.agent()], clock=clock) as rt:
        run = await rt.start("a", "Go.")
        await pass_time(rt, clock, seconds - 60)
        state = await run.state()
        assert state.status == "waiting" and f"{code}: It is a bad day." in state.reason
        assert caplog.text.count("Runs are waiting for a model") == 1
        await pass_time(rt, clock, 60)
        with pytest.raises(RunFailed) as failure:
            await run.result()
        assert failure.value.code == code
        await run.resume()
        await pass_time(rt, clock, 300)
        outage.code = None
        await pass_time(rt, clock, 60)
        assert await run.result() == "ok"


async def test_the_time_of_an_outage_outlives_the_worker_and_429s_use_none_of_it(connect, clock):
    outage = Outage(clock, "rate_limited")
    async with connect(outage.agent(), clock=clock) as rt:
        run = await rt.start("a", "Go.")
        await pass_time(rt, clock, 900, step=300)
        outage.code = "model_unavailable"
        await pass_time(rt, clock, 600, step=200)
        assert await status(run) == "waiting"
    async with connect(outage.agent(), clock=clock) as rt:
        await pass_time(rt, clock, 200, step=200)
        assert await status(await rt.get(run.id)) == "failed"


async def test_runs_that_fail_together_try_again_apart_and_never_spin(clock):
    agents = [Outage(clock, "model_unavailable").agent(retries=Retry(initial=0))]
    async with perdure.connect("memory://", agents=agents, clock=clock) as rt:
        runs = [await rt.start("a", "Go.") for _ in range(10)]
        await settle(rt)
        pauses = {(await logged(run, "model.retrying"))[-1].data["until"] - clock.now() for run in runs}
    assert len(pauses) > 5 and all(0.5 <= each <= 1 for each in pauses)


@pytest.mark.parametrize(
    ("code", "retries", "tries"),
    [("rate_limited", Retry(2), 2), ("model_unavailable", Retry(15), 15), ("model_error", Retry(), 3)],
)
async def test_explicit_attempts_win_and_what_is_no_outage_gets_three(clock, code, retries, tries):
    outage = Outage(clock, code)
    async with perdure.connect("memory://", agents=[outage.agent(retries=retries)], clock=clock) as rt:
        run = await rt.start("a", "Go.")
        await pass_time(rt, clock, 900)
        assert (await status(run), len(outage.tries)) == ("failed", tries)


async def test_a_daily_quota_is_waited_for(clock):
    outage = Outage(clock, "rate_limited", retry_after=80_000)
    async with perdure.connect("memory://", agents=[outage.agent()], clock=clock) as rt:
        run = await rt.start("a", "Go.")
        await settle(rt)
        outage.code = None
        await pass_time(rt, clock, 80_000, step=40_000)
        assert await run.result() == "ok" and outage.tries[1] - outage.tries[0] == 80_000


async def test_a_bad_key_fails_at_once(server, clock):
    server.answer(Status(401))
    async with (
        aclosing(model_for(CHAT, server)) as model,
        perdure.connect("memory://", agents=[Agent("a", model=model)], clock=clock) as rt,
    ):
        with pytest.raises(RunFailed, match="Check the API key"):
            await rt.run("a", "Go.")


@pytest.mark.parametrize("wire", WIRES, ids=lambda wire: wire.provider)
async def test_only_a_server_that_gave_no_response_counts_as_not_reached(wire, server):
    server.answer(Stream(wire.without_end(wire.reply("Half")), "broken"), Status(503))
    request = perdure.LLMRequest("", [perdure.ChatMessage("user", (perdure.Text("Go."),))])
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        wrong = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        for url, reached in [(server.url, True), (server.url, True), (wrong, False)]:
            async with aclosing(model_for(wire, server, base_url=url + wire.suffix)) as model:
                with pytest.raises(ModelError) as failure:
                    await model.generate(request, lambda text: None)
            assert (failure.value.code, failure.value.reached) == ("model_unavailable", reached)


async def test_a_server_that_is_gone_is_waited_for_only_by_a_database_that_has_reached_it(connect, clock):
    with model_server() as server:
        server.answer(CHAT.reply("Hello"))
        async with aclosing(model_for(CHAT, server)) as model, connect(Agent("a", model=model)) as rt:
            assert await rt.run("a", "Go.") == "Hello"
    with socket.socket() as unheard:  # keeps the port, so that nothing else can answer there
        unheard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        unheard.bind(server.server_address)
        agent = Agent("a", model=model)
        newcomer = perdure.connect("memory://", agents=[agent], clock=clock)
        for runtime, expected in [(connect(agent, clock=clock), "waiting"), (newcomer, "failed")]:
            async with aclosing(model), runtime as rt:
                run = await rt.start("a", "Go.")
                await pass_time(rt, clock, 24, step=8)
                assert await status(run) == expected


async def test_after_one_429_every_worker_holds_back_that_key_and_no_other(connect, server, clock):
    server.answer(Status(429, "Slow down", {"retry-after": "30"}), *[CHAT.reply("Hello")] * 3)
    first, same, other = (model_for(CHAT, server, api_key=key) for key in (KEY, KEY, KEY + "2"))
    # The second worker's agent has one attempt, which being held back must not spend.
    second = [Agent("same", model=same, retries=Retry(1)), Agent("other", model=other)]
    async with (
        aclosing(first),
        aclosing(same),
        aclosing(other),
        connect(Agent("a", model=first), clock=clock) as one,
        connect(*second, clock=clock) as two,
    ):
        refused = await one.start("a", "Go.")
        await settle(one)
        held = await two.tenant("acme").start("same", "Go.")
        assert await two.run("other", "Go.") == "Hello"
        await pass_time(two, clock, 29, step=29)
        state = await held.state()
        assert (state.status, len(server.requests)) == ("waiting", 2) and "429" in state.reason
        (timer,) = await logged(held, "timer.started")
        assert "all workers back off" in timeline.describe(timer.kind, timer.data)
        await clock.advance(1)
        assert (await refused.result(), await held.result()) == ("Hello", "Hello")


async def test_a_router_uses_its_fallback_while_its_model_is_paused(server, clock):
    server.answer(Status(429, "Slow down", {"retry-after": "30"}), *[CHAT.reply("Hello")] * 4)
    async with (
        aclosing(model_for(CHAT, server, "large")) as large,
        aclosing(model_for(CHAT, server, "small")) as small,
    ):
        agent = Agent("a", model=Router(large, fallbacks=[small]))
        async with perdure.connect("memory://", agents=[agent], clock=clock) as rt:
            for seconds in (10, 20, 0):
                assert await rt.run("a", "Go.") == "Hello"
                await clock.advance(seconds)
    assert [each.body["model"] for each in server.requests] == ["large", "small", "small", "large"]


async def test_a_pause_that_a_wrong_clock_wrote_holds_nobody_back(connect, server, clock):
    server.answer(Status(429, "Slow down", {"retry-after": "30"}), CHAT.reply("Hello"))
    await clock.advance(365 * 86_400)
    async with aclosing(model_for(CHAT, server)) as model:
        async with connect(Agent("a", model=model), clock=clock) as rt:
            await rt.start("a", "Go.")
            await settle(rt)
        async with connect(Agent("a", model=model)) as rt:
            assert await rt.run("a", "Go.") == "Hello"


async def test_a_parent_says_that_its_child_waits_out_an_outage():
    def down(messages):
        raise perdure.ModelError("It is a bad day.", code="model_unavailable", retryable=True)

    child = perdure.Agent("child", model=FunctionModel(down))

    @perdure.workflow
    async def parent(ctx: perdure.Context) -> str:
        return await ctx.call(child, "Hi")

    async with perdure.connect("memory://", agents=[parent, child], clock=ManualClock()) as rt:
        run = await rt.start(parent)
        await settle(rt)
        assert "model_unavailable: It is a bad day." in (await run.state()).reason
