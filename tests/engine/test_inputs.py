"""Records as an agent's input."""

import json
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel, Field, RootModel, SecretStr

import perdure
from perdure import Agent, ConfigError, InvalidInput, Middleware, RunFailed, workflow
from perdure.testing import FunctionModel, call
from tests.support.waiting import eventually


class Account(BaseModel):
    name: str
    key: SecretStr
    margin: int = Field(exclude=True)


class Order(BaseModel):
    item: str = Field(alias="itemName")
    due: date


@dataclass
class Visit:
    account: Account


ACCOUNT = Account(name="Ada", key="hunter22", margin=7)
SHOWN = {"name": "Ada", "key": "**********"}
ORDER = {"itemName": "tea", "due": "2030-01-02"}

echo = Agent("echo", model=FunctionModel(lambda messages: messages[-1].text))
packer = Agent("packer", model=echo.model, input=Order)


@workflow
async def relay(ctx, visit: Visit):
    return await ctx.call(echo, visit)


async def test_the_model_is_shown_a_record_as_json_without_its_secrets(connect):
    async with connect(echo, relay) as rt, connect(worker=False) as client:
        assert json.loads(await rt.run(echo, ACCOUNT, thread="t")) == SHOWN
        assert json.loads((await rt.history(echo, "t"))[0].text) == SHOWN
        assert json.loads(await client.run("echo", Visit(ACCOUNT))) == {"account": SHOWN}
        assert json.loads(await rt.run(relay, Visit(ACCOUNT))) == {"account": SHOWN}
        assert json.loads(await rt.run(echo, {"a": [ACCOUNT], "b": ACCOUNT.key})) == {
            "a": [SHOWN],
            "b": "**********",
        }
        with pytest.raises(InvalidInput, match=r"got a list as input.*Put other values in a dict"):
            await rt.start(echo, RootModel[list[int]]([1]))


async def test_a_schedule_gives_a_record(clock):
    async with perdure.connect("memory://", agents=[echo], clock=clock, settings={"poll": 0.01}) as rt:
        await rt.schedule("daily", echo, ACCOUNT, cron="* * * * *")
        await clock.advance(61)
        [state] = await eventually(rt.runs)
        assert json.loads(await (await rt.get(state.id)).result()) == SHOWN


async def test_a_declared_type_is_checked_wherever_the_input_comes_from(connect):
    class Hook(Middleware):
        async def on_start(self, meta, input):
            pass

    @workflow
    async def outer(ctx):
        return await ctx.call(packer, Order(**ORDER))

    async with connect(packer, outer, middleware=[Hook()]) as rt, connect(worker=False) as client:
        assert json.loads(await rt.run(packer, ORDER)) == ORDER
        assert json.loads(await rt.run(outer)) == {"item": "tea", "due": "2030-01-02"}
        with pytest.raises(InvalidInput, match="not a valid Order: due"):
            await rt.start(packer, {"itemName": "tea"})
        with pytest.raises(RunFailed, match="not a valid Order"):
            await client.run("packer", "tea")


async def test_a_model_that_calls_the_agent_is_asked_for_its_type():
    model = FunctionModel(
        lambda m: m[-1].blocks[0].text if m[-1].role == "tool" else call("packer", input=ORDER)
    )
    desk = Agent("desk", model=model, tools=[packer])
    assert "itemName" in json.dumps(desk.tools["packer"].spec.schema)
    async with perdure.connect("memory://", agents=[desk]) as rt:
        assert json.loads(await rt.run(desk, "go")) == {"item": "tea", "due": "2030-01-02"}


def test_a_declared_type_can_hide_nothing():
    class Quote(BaseModel):
        margin: int = Field(exclude=True)

    for kind, field in [(list[Visit], "Account.key"), (Quote, "Quote.margin")]:
        with pytest.raises(ConfigError, match=f"{field} is secret or excluded"):
            Agent("a", model=echo.model, input=kind)
