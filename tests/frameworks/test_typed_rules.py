"""Rules see a foreign tool's arguments as its function does, so that they can compare one with an enum."""

import enum
from decimal import Decimal

import agents
import pydantic_ai
import pytest
from langchain.tools import tool as langchain_tool

import perdure
from perdure import testing
from perdure.serving.cli.options import edits
from tests.frameworks.chat_server import call, script
from tests.frameworks.test_openai_agents_and_langchain import both, server  # noqa: F401
from tests.frameworks.test_pydantic_ai import Script, use, uses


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


@pytest.mark.parametrize("theirs", [langchain_tool, agents.function_tool, pydantic_ai.Tool])
async def test_only_decimals_are_compared_by_value_in_an_agent_of_ours(theirs):
    made = []

    def send(amount: Decimal, version: float | str) -> None:
        """Send."""
        made.append(version)

    calls = [("5.1", "1.10"), ("5.10", "1.10"), ("5.1", "1.1")]
    model = testing.ScriptedModel([[testing.call("send", amount=a, version=v) for a, v in calls], "Done."])
    agent = perdure.Agent("teller", model=model, tools=[perdure.tool(theirs(send))])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "go")
    assert sorted(made) == ["1.1", "1.10"]


LONG = "0.123456789012345678"
SENT = [
    f'{{"amount": {LONG}, "rate": {LONG}, "version": "1.10"}}',
    f'{{"amount": "{LONG}0", "rate": {LONG}, "version": "1.10"}}',
    f'{{"amount": {LONG}, "rate": {LONG}, "version": "1.1"}}',
]


async def sends_exactly(make):
    made = []

    def send(amount: Decimal, rate: float, version: float | str) -> str:
        """Send."""
        made.append((version, amount, rate))
        return "Sent."

    agent = make(send)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "go")
    assert sorted(made) == [(each, Decimal(LONG), float(LONG)) for each in ("1.1", "1.10")]


@both
async def test_amounts_are_exact_in_a_durable_agent(server, make):  # noqa: F811
    script(server, [("send", each) for each in SENT])
    await sends_exactly(lambda send: make(server, [send]))


async def test_amounts_are_exact_for_pydantic_ai():
    model = Script(uses(*(pydantic_ai.ToolCallPart("send", each) for each in SENT)), "Done.")
    await sends_exactly(lambda send: perdure.durable(pydantic_ai.Agent(model, name="teller", tools=[send])))


@both
async def test_an_edit_of_a_durable_agents_call_is_exact(server, make):  # noqa: F811
    def send(amount: Decimal) -> str:
        """Send."""
        return f"Sent {amount}."

    script(server, call("send", amount=1))
    agent = make(server, [send], approval=["send"])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "go")
        [request] = (await run.wait()).requests
        await rt.approve(request.id, arguments=edits(f'{{"amount": {LONG}}}'))
        assert f"Sent {LONG}." in await run.result()
