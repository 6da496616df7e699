"""Tools as people write them."""

from functools import partial
from typing import Annotated

import pytest
from pydantic import BaseModel

import perdure
from perdure import Agent, ConfigError, ToolContext, tool
from perdure.testing import call
from tests.values.test_validation import relay


def shown(request, *tools):
    return perdure.run(relay(request, *tools), "Go.", "memory://")


class Till:
    def __init__(self, cents):
        self.cents = cents

    def is_large(self, cents):
        return cents > self.cents

    @tool(approval=is_large)
    def take(self, ctx: ToolContext, cents: int) -> int:
        return self.cents - cents

    async def count(self) -> int:
        return self.cents

    async def __call__(self, times: int) -> int:
        """Multiply the cash."""
        return self.cents * times


def test_a_method_works_on_its_own_object():
    small, large = Till(10), Till(500)
    assert list(small.take.spec.schema["properties"]) == ["cents"]
    assert shown(call("take", cents=3), small.take) == "7"
    assert shown(call("take", cents=30), large.take) == "470"
    assert shown(call("count"), large.count) == "500"


async def test_a_methods_approval_rule_gets_the_object_too():
    assert await Till(10).take.approval({"cents": 30})
    assert not await Till(500).take.approval({"cents": 30})


def test_a_method_without_its_object_is_refused():
    with pytest.raises(ConfigError, match="Take it from an object"):
        Agent("a", model="openai:none", tools=[Till.take])


def test_a_callable_object_is_named_after_its_class():
    assert tool(Till(4)).spec.description == "Multiply the cash."
    assert shown(call("Till", times=3), Till(4)) == "12"


async def invoices(database: object, year: int, account: str = "anybody") -> str:
    """List the invoices."""
    return f"{database} {year} {account}"


def test_what_a_partial_binds_is_hidden_from_the_model_and_closed_to_it():
    mine = tool(partial(partial(invoices, "ledger"), account="acct_7"))
    assert (mine.name, mine.spec.description) == ("invoices", "List the invoices.")
    assert list(mine.spec.schema["properties"]) == ["year"]
    assert shown(call("invoices", year=2030), mine) == "ledger 2030 acct_7"
    refusal = shown(call("invoices", year=2030, account="acct_8"), mine)
    assert "no parameter 'account'" in refusal
    assert "acct_7" not in refusal


async def test_a_partial_of_a_tool_keeps_its_rules():
    @tool(approval=lambda account, cents: account == "reserve", trust="owner")
    async def move(account: str, cents: int) -> None: ...

    bound = relay("", partial(move, "reserve")).tools["move"]
    assert bound.rules == move.rules
    assert await bound.approval({"cents": 1})


def test_a_note_in_annotated_describes_its_parameter():
    def forecast(city: Annotated[str, "In English"], days: Annotated[int, "At most 9"] | None = None): ...

    properties = tool(forecast).spec.schema["properties"]
    assert [each["description"] for each in properties.values()] == ["In English", "At most 9"]


class Spot(BaseModel):
    row: int


def test_json_in_a_string_fills_only_a_parameter_that_takes_no_string():
    async def book(spot: Spot, seats: list[int] | None, note: str | list[str]) -> str:
        return repr([spot, seats, note])

    request = call("book", spot='{"row": 4}', seats=" [1, 2]", note='["aisle"]')
    assert shown(request, book) == """[Spot(row=4), [1, 2], '["aisle"]']"""
