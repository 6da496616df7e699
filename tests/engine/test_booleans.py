"""Pydantic reads true as 1. Where a number is declared, it is refused like any other wrong type."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

import perdure
from perdure import Agent, InvalidInput, RunFailed, tool, workflow
from perdure.agents.booleans import check_numbers
from perdure.fabric.log.recording import recording
from perdure.infrastructure.codec import JsonCodec
from perdure.testing import ScriptedModel, call
from tests.engine.test_loop import echoing


class Line(BaseModel):
    count: int = Field(alias="qty")
    is_gift: bool = False


@dataclass
class Dimmer:
    kind: Literal["dimmer"]
    level: float


@dataclass
class Switch:
    kind: Literal["switch"]
    level: bool


WRONG = [
    (int, True),
    (float, False),
    (Decimal, True),
    (int | None, True),
    (dict[str, list[float]], {"a": [1.5, True]}),
    (tuple[bool, int], [True, True]),
    (list[Line], [{"qty": True}]),
    (list[Line], [{"count": True}]),
    (Dimmer | Switch, {"kind": "dimmer", "level": True}),
]
RIGHT = [
    (bool, True),
    (Any, [True]),
    (int | bool, True),
    (Line, {"qty": 1, "is_gift": True}),
    (Dimmer | Switch, {"kind": "switch", "level": True}),
]


def taking(kind):
    async def take(value: kind) -> str:
        return f"took {value!r}"

    async def flow(ctx, value: kind) -> str:
        return await take(value)

    return tool(take), workflow(flow)


@pytest.mark.parametrize(("kind", "value"), WRONG)
async def test_an_input_is_refused(kind, value):
    _, flow = taking(kind)
    typed = Agent("typed", model=ScriptedModel(["Hi"]), input=kind)
    async with perdure.connect("memory://", agents=[flow, typed]) as rt:
        for agent in (flow, typed):
            with pytest.raises(InvalidInput, match="a number is needed"):
                await rt.start(agent, value)


async def test_the_worker_refuses_an_input_whose_sender_lacked_the_type(connect):
    async with connect(taking(int)[1]), connect(worker=False) as client:
        with pytest.raises(RunFailed, match="a number is needed"):
            await client.run("flow", True)


@pytest.mark.parametrize(("kind", "value"), [*WRONG, (list[int], "[true]")])
async def test_a_models_argument_is_refused(kind, value):
    agent = Agent("a", model=echoing(call("take", value=value)), tools=[taking(kind)[0]])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert "a number is needed" in await rt.run(agent, "go")


@pytest.mark.parametrize(("kind", "value"), RIGHT)
async def test_true_stays_true_where_it_may_stand(kind, value):
    take, flow = taking(kind)
    agent = Agent("a", model=echoing(call("take", value=value)), tools=[take])
    async with perdure.connect("memory://", agents=[agent, flow]) as rt:
        assert "True" in await rt.run(agent, "go")
        assert "True" in await rt.run(flow, value)


async def test_a_model_that_answers_true_for_a_number_is_asked_again():
    agent = Agent("a", model=ScriptedModel(['{"value": true}', '{"value": 7}']), output=int)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "go") == 7


@pytest.mark.parametrize("format", [1, 2])
def test_what_is_stored_already_still_restores(format):
    values = recording(format, JsonCodec(1000))
    take, flow = taking(list[int])
    assert values.restore([True], list[int], "It") == [1]
    assert values.restore_arguments(take, {"value": [True]}) == {"value": [1]}
    assert flow.restore([True]) == flow.admit([True]) == [1]


def test_the_odd_schemas_of_other_servers_are_read():
    """PHP writes an empty object as a list."""
    options = {"type": "object", "properties": []}
    schema = {"properties": {"options": options, "count": {"type": ["integer", "null"]}}}
    check_numbers({"options": {"is_quick": True}}, schema, "The call")
    with pytest.raises(InvalidInput, match="for count"):
        check_numbers({"count": True}, schema, "The call")
