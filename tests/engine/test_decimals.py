"""Amounts are compared by their value, and keep their digits."""

from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import pytest

import perdure
from perdure import Agent, Context, ToolFailed, tool, workflow
from perdure.testing import ScriptedModel, call

LONG = "12345678901234567.89"


@dataclass
class Money:
    amount: Decimal


@dataclass
class Bill:
    lines: list[Money | None]
    rate: float


@pytest.mark.parametrize("with_uuid", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        ("100.1", "100.10", True),
        ("1E+2", "100.00", True),
        ("1." + "0" * 40 + "1", "1." + "0" * 40 + "2", False),
    ],
)
async def test_a_retry_of_an_equal_amount_waits_for_the_doubt(first, second, is_equal, with_uuid):
    paid = []

    @tool
    async def pay(money: Money, reference: str) -> None:
        paid.append(str(money.amount))
        raise KeyError("receipt")

    @workflow
    async def retry(ctx: Context) -> None:
        for amount in (first, second):
            with suppress(ToolFailed):
                await ctx.call(pay, Money(Decimal(amount)), str(ctx.uuid()) if with_uuid else "")

    async with perdure.connect("memory://", agents=[retry]) as rt:
        state = await (await rt.start(retry)).wait()
    assert (state.status, paid) == (("blocked", [first]) if is_equal else ("completed", [first, second]))


async def test_one_amount_written_in_two_ways_in_a_reply_is_paid_once():
    paid = []

    async def pay(amount: Decimal) -> None:
        paid.append(amount)

    model = ScriptedModel([[call("pay", amount="100.10"), call("pay", amount=100.1)], "Done."])
    agent = Agent("clerk", model=model, tools=[pay])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Pay.")
    assert paid == [Decimal("100.10")]


async def test_a_start_with_an_equal_amount_is_a_repeat():
    @workflow
    async def echo(ctx: Context, money: Money) -> str:
        return str(money.amount)

    async with perdure.connect("memory://", agents=[echo]) as rt:
        assert [await rt.run(echo, Money(Decimal(each)), id="a") for each in ("1.50", "1.5")] == ["1.50"] * 2


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        (
            Bill,
            f'{{"lines": [{{"amount": {LONG}}}], "rate": {LONG}}}',
            Bill([Money(Decimal(LONG))], float(LONG)),
        ),
        (Decimal, f'{{"value": {LONG}}}', Decimal(LONG)),
        (Decimal, LONG, Decimal(LONG)),
        (dict[str, Decimal], f'{{"a": {LONG}}}', {"a": Decimal(LONG)}),
        (dict, f'{{"a": {LONG}}}', {"a": float(LONG)}),
    ],
)
async def test_a_long_number_in_an_answer_reaches_a_decimal_whole(output, answer, expected):
    agent = Agent("assessor", model=ScriptedModel([answer]), output=output)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "How much?") == expected


async def test_codes_that_look_like_one_number_are_different_calls():
    written = []

    async def write(value: float | str) -> None:
        written.append(value)

    codes = ["007", "7", "1e2", "100", "1.10", "1.1"]
    model = ScriptedModel([[call("write", value=each) for each in codes], "Done."])
    agent = Agent("clerk", model=model, tools=[write])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Write.")
    assert sorted(written) == sorted(codes)
