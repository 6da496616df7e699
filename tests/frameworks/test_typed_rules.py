"""Rules see a foreign tool's arguments as its function does, so that they can compare one with an enum."""

import enum
from decimal import Decimal

import agents
import pydantic_ai
import pytest
from langchain.tools import tool as langchain_tool

import perdure
from perdure import testing
from tests.frameworks.chat_server import call, script
from tests.frameworks.test_openai_agents_and_langchain import both, server  # noqa: F401
from tests.frameworks.test_pydantic_ai import Script, use


class Currency(enum.Enum):
    EUR = "eur"
    USD = "usd"


def pay(amount: Decimal, currency: Currency = Currency.USD) -> str:
    """Pay."""
    raise TimeoutError


def in_dollars(amount, currency):
    return currency is Currency.USD


def reconcile(ctx, amount, currency):
    return f"paid {amount * 2} {currency.name}"


async def check(agent):
    seen = []

    def policy(action):
        seen.append(dict(action.arguments))
        return perdure.Allow()

    async with perdure.connect("memory://", agents=[agent], policy=policy) as rt:
        run = await rt.start(agent, "go", thread="t")
        [request] = (await run.wait()).requests
        assert request.kind == "approval"
        assert seen[0] == {"amount": Decimal("1.10"), "currency": Currency.USD}
        await rt.approve(request.id)
        assert (await run.wait()).status == "completed"
        assert "paid 2.20 USD" in str(await rt.history(agent, "t"))


@both
async def test_in_a_durable_agent(server, make):  # noqa: F811
    script(server, call("pay", amount="1.10"))
    await check(make(server, [pay], approval={"pay": in_dollars}, reconcile={"pay": reconcile}))


@pytest.mark.parametrize("theirs", [langchain_tool, agents.function_tool, pydantic_ai.Tool])
async def test_in_an_agent_of_ours(theirs):
    tool = perdure.tool(theirs(pay), approval=in_dollars, reconcile=reconcile)
    model = testing.ScriptedModel([testing.call("pay", amount="1.10"), "Done."])
    await check(perdure.Agent("teller", model=model, tools=[tool]))


def tip(cents: list[int]) -> str:
    """Tip."""
    return f"tipped {cents}"


async def refuses_true(agent):
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "go", thread="t")
        history = str(await rt.history(agent, "t"))
        assert "a number is needed" in history and "tipped" not in history


@both
async def test_true_is_no_number_in_a_durable_agent(server, make):  # noqa: F811
    script(server, call("tip", cents=[True]))
    await refuses_true(make(server, [tip]))


async def test_true_is_no_number_for_pydantic_ai():
    model = Script(use("tip", cents=[True]), "Done.")
    await refuses_true(perdure.durable(pydantic_ai.Agent(model, name="teller", tools=[tip])))


@pytest.mark.parametrize("theirs", [langchain_tool, agents.function_tool, pydantic_ai.Tool])
async def test_true_is_no_number_in_an_agent_of_ours(theirs):
    model = testing.ScriptedModel([testing.call("tip", cents=[True]), "Done."])
    await refuses_true(perdure.Agent("teller", model=model, tools=[perdure.tool(theirs(tip))]))
