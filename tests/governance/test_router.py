"""Choosing a model by a request's score, and by which is up."""

import asyncio

import pytest

import perdure
from perdure import Agent, ConfigError, ModelError, Retry, Router, RunFailed, Score, tool
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.governance import logic
from tests.providers.wires import CHAT, MESSAGES, configure, model_for
from tests.support.model_server import Status, model_server
from tests.support.waiting import logged


@tool(approval=True)
async def pay() -> str:
    return "paid"


def named(name):
    return FunctionModel(lambda messages: call("pay") if messages[-1].text == "pay" else name)


class Failing:
    def __init__(self, code, retryable=True):
        self.error, self.calls = ModelError("It failed.", code, retryable=retryable), 0

    async def generate(self, request, on_text):
        self.calls += 1
        on_text("Half a ")
        await asyncio.sleep(0)
        raise self.error


async def routes(run):
    return [each.data["route"] for each in await logged(run, "model.completed")]


async def test_a_harder_request_gets_an_abler_tier_and_the_log_says_why():
    bot = Agent("bot", model=Router({"small": named("small"), "large": named("large")}))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        assert await rt.run(bot, "Hello") == "small"
        run = await rt.start(bot, "Debug this: ```x```")
        assert await run.result() == "large"
        [route] = await routes(run)
    assert (route["score"], route["reasons"]) == (0.55, ["code", "words that ask for reasoning"])


@logic
async def test_a_tool_loop_keeps_its_model_across_a_replay_and_the_next_turn_chooses_anew(connect):
    scores = [Score(1, ["first"]), 0]
    router = Router([named("small"), named("large")], score=lambda request: scores.pop(0))
    async with connect(bot := Agent("bot", model=router, tools=[pay]), settings={"keep_parked": 0}) as rt:
        run = await rt.start(bot, "pay", thread="t")
        await rt.approve((await run.wait()).requests[0].id)
        assert await run.result() == "large"
        assert await rt.run(bot, "Hello", thread="t") == "small"


@pytest.mark.parametrize("code", ["model_unavailable", "rate_limited", "quota_exhausted"])
async def test_a_fallback_takes_over_for_the_rest_of_the_run_and_readers_end_with_its_text(code):
    down = Failing(code)
    bot = Agent("bot", model=Router(down, fallbacks=[named("spare")]), tools=[pay])
    async with perdure.connect("memory://", agents=[bot]) as rt:
        run, text = await rt.start(bot, "pay"), ""
        async for event in run.stream():
            if event.kind == "request.opened":
                await rt.approve((await run.wait()).requests[0].id)
            elif event.kind in ("text.delta", "text.reset"):
                text = text + event.data["text"] if event.kind == "text.delta" else ""
        assert text == "spare" and down.calls == 1
        assert [(r["fallback"], r.get("outages")) for r in await routes(run)] == [(1, [code]), (1, None)]


async def test_a_named_model_of_another_provider_takes_over(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with model_server() as server:
        configure(monkeypatch, CHAT, server)
        server.answer(Status(529, MESSAGES.overloaded()), CHAT.reply("Spare"))
        first = model_for(MESSAGES, server)
        bot = Agent("bot", model=Router(first, fallbacks=[f"{CHAT.provider}:{CHAT.name}"]))
        async with perdure.connect("memory://", agents=[bot]) as rt:
            assert await rt.run(bot, "Hello") == "Spare"
        await first.aclose()


@pytest.mark.parametrize("code, calls", [("model_auth", (1, 0)), ("model_unavailable", (2, 2))])
async def test_only_outages_reach_the_fallback_and_all_are_retried_together(code, calls):
    first, spare = Failing(code, code != "model_auth"), Failing("quota_exhausted", False)
    bot = Agent("bot", model=Router(first, fallbacks=[spare]), retries=Retry(2, initial=0))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        with pytest.raises(RunFailed) as caught:
            await rt.run(bot, "Hello")
    assert caught.value.code == code and (first.calls, spare.calls) == calls


async def test_a_thread_is_fitted_to_the_smallest_window():
    large, small = (ScriptedModel(["Hi"], context_window=size) for size in (9000, 500))
    async with perdure.connect(
        "memory://", agents=[bot := Agent("bot", model=Router(large, fallbacks=[small]))]
    ) as rt:
        await (run := await rt.start(bot, "Hello")).result()
        assert (await logged(run, "model.completed"))[0].data["context"]["window"] == 500


@pytest.mark.parametrize("score", [2, float("nan"), "high"])
async def test_a_score_out_of_range_fails_clearly(score):
    bot = Agent("bot", model=Router(named("only"), score=lambda request: score))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        with pytest.raises(RunFailed, match="from 0 to 1"):
            await rt.run(bot, "Hello")


@pytest.mark.parametrize("tiers", [[], ["no-provider"], {"small": None}])
def test_a_router_without_usable_tiers_is_refused(tiers):
    with pytest.raises(ConfigError):
        Router(tiers)
