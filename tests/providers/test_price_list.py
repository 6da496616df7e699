"""What a runtime learns from the price list before it calls a model."""

import subprocess
import sys

import pytest

import perdure
from perdure import Agent, Budget, Router, RunFailed
from perdure.infrastructure.providers.pricing import Price
from tests.providers.wires import MESSAGES, model_for

each_form = pytest.mark.parametrize("form", [lambda model: model, Router], ids=["alone", "routed"])


@each_form
@pytest.mark.parametrize(
    ("budget", "limits", "named"),
    [(Budget(cost=1), {}, "Budget"), (None, {"cost_per_day": 1}, "tenant default")],
    ids=["budget", "cap"],
)
async def test_an_unpriced_model_is_never_called_under_a_limit_on_cost(server, form, budget, limits, named):
    unpriced, priced = (model_for(MESSAGES, server, "unheard-of", price=each) for each in (None, Price(1, 1)))
    agents = [Agent(name, model=form(each), budget=budget) for name, each in [("a", unpriced), ("b", priced)]]
    server.answer(MESSAGES.reply("First"))
    server.answer(MESSAGES.reply("Second"))
    async with perdure.connect("memory://", agents=agents, settings={"limits": limits}) as rt:
        with pytest.raises(RunFailed, match=f"unpriced.*{named}"):
            await rt.run("a", "Hi")
        assert await rt.run("b", "Hi") == "First"
    await priced.aclose()


LOADING = """
import asyncio, sys, threading
import perdure
from perdure.infrastructure.providers.anthropic import AnthropicModel

def report(event, arguments):
    if event == "import" and arguments[0].startswith("genai_prices."):
        print("loop" if threading.current_thread() is threading.main_thread() else "thread")

async def main():
    model = AnthropicModel("unheard-of", api_key="key", base_url=sys.argv[1])
    agent = perdure.Agent("a", model=lambda meta: perdure.Router(model), budget=perdure.Budget(cost=1))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await (await rt.start(agent, "Hi")).wait()

sys.addaudithook(report)
asyncio.run(main())
"""


@pytest.mark.slow
def test_the_price_list_is_not_loaded_on_the_event_loop(server):
    printed = subprocess.check_output([sys.executable, "-c", LOADING, server.url], text=True)
    assert set(printed.split()) == {"thread"}
