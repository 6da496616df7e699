"""Model calls that end without a report of their usage are charged all the same."""

import asyncio

import pytest

from perdure import Agent, Budget, LLMResponse, ModelError, Refused, Retry, RunFailed, Text, Usage
from tests.governance import logic
from tests.support.waiting import eventually

WORDS = "word " * 900


class Endless:
    def __init__(self):
        self.calls = 0

    async def generate(self, request, on_text):
        on_text(WORDS)
        self.calls += 1
        await asyncio.Event().wait()


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("cap", [{"tokens_per_day": 1000}, {"cost_per_day": 0.01}])
@logic
async def test_a_cancelled_call_counts_towards_the_tenants_cap(connect, cap, force):
    model = Endless()
    bot = Agent("bot", model=model)

    async def is_refused(rt):
        try:
            await rt.start(bot, "Later", delay=3600)
        except Refused:
            return True
        return False

    async with connect(bot, settings={"limits": cap}) as rt:
        run = await rt.start(bot, "Go")
        await eventually(lambda: model.calls)
        await run.cancel(force=force)
        await eventually(lambda: is_refused(rt), seconds=20)


async def test_an_interrupted_run_has_the_estimate_in_its_usage(connect):
    model = Endless()
    model.cost_of = lambda usage: usage.output_tokens / 1000
    bot = Agent("bot", model=model)
    async with connect(bot) as rt:
        first = await rt.start(bot, "Go", thread="t")
        await eventually(lambda: model.calls)
        second = await rt.start(bot, "No, stop", thread="t", busy="interrupt")
        usage = (await first.wait()).usage
        await second.cancel()
    assert (usage.output_tokens, usage.cost) == (1500, 1.5)
    assert usage.input_tokens > 0


class BreaksOff:
    async def generate(self, request, on_text):
        on_text(WORDS)
        raise ModelError("The stream ended early.", retryable=True)


class Silent:
    async def generate(self, request, on_text):
        on_text(WORDS)
        return LLMResponse((Text(WORDS),), "pause", Usage())


@logic
@pytest.mark.parametrize("model", [BreaksOff, Silent])
async def test_replies_without_usage_spend_a_budget(connect, model):
    bot = Agent("bot", model=model(), budget=Budget(tokens=2000), retries=Retry(attempts=50, initial=0.01))
    async with connect(bot) as rt:
        with pytest.raises(RunFailed, match=r"Budget\(tokens=2000\)"):
            await rt.run(bot, "Go")
