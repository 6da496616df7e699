"""Values that people, scripts and strangers give."""

import json
import sys
from decimal import Decimal

import pandas
import pytest
from pydantic import BaseModel

from perdure import ConfigError, Context, InvalidInput, ToolFailed, tool, workflow
from perdure.testing import call
from tests.capabilities.test_chains import scripter
from tests.values.test_validation import Parcel, http, relay

in_memory = pytest.mark.parametrize("kind", ["memory"], indirect=True)


class Receipt(BaseModel):
    total: Decimal


@pytest.mark.parametrize("error", [TimeoutError, KeyError], ids=["own attempt", "earlier attempt"])
async def test_a_doubt_is_settled_only_with_a_result_of_the_tools_type(connect, error):
    paid = []

    async def pay() -> Receipt:
        paid.append(1)
        raise error

    @workflow
    async def buy(ctx: Context) -> Decimal:
        try:
            return (await ctx.call(pay)).total
        except ToolFailed:
            return (await ctx.call(pay)).total

    async with connect(buy) as rt:
        run = await rt.start(buy)
        [doubt] = (await run.wait()).requests
        assert "--result" in doubt.command
        for wrong in ("paid", {"total": "much"}):
            with pytest.raises(InvalidInput, match=r"of type Receipt.*--result"):
                await rt.resolve(doubt.id, "done")
            await rt.resolve(doubt.id, "done", result=wrong)
            [doubt] = (await run.wait()).requests
            assert "not a valid Receipt" in doubt.prompt
        await rt.resolve(doubt.id, "done", result={"total": "1.50"})
        assert (await run.result(), paid) == (Decimal("1.50"), [1])


@in_memory
async def test_a_read_whose_result_cannot_be_stored_is_not_said_to_have_taken_effect(connect):
    agent = relay(call("look"), tool(lambda: object(), name="look", effect="read"))
    async with connect(agent) as rt:
        said = await rt.run(agent, "Go.")
    assert "cannot be stored" in said
    assert "took effect" not in said


def test_a_pandas_timestamp_parameter_is_told_to_be_a_datetime():
    def report(days: list[pandas.Timestamp] | None) -> None: ...

    with pytest.raises(ConfigError, match="Annotate it with datetime"):
        tool(report)


@in_memory
async def test_bytes_pass_through_a_script(connect):
    saved = []

    async def fetch() -> bytes:
        return b"\xff\0"

    async def save(pages: list[bytes]) -> None:
        saved.extend(pages)

    agent = scripter(fetch, save)
    async with connect(agent) as rt:
        await rt.run(agent, r"await save(pages=[await fetch(), b'\xfeabc', b'abcd'])")
        assert "not base64" in await rt.run(agent, "await save(pages=['%'])")
    assert saved == [b"\xff\0", b"\xfeabc", b"abcd"]


@in_memory
@pytest.mark.parametrize("name", [f"{Parcel.__module__}:Parcel", "this:Parcel"])
async def test_data_that_imitates_a_stored_object_stays_data(connect, name):
    forged = {"$object": {"form": "fields", "classes": [name], "state": {"weight": -1}}}

    async def send(parcel: Parcel) -> str:
        return "sent"

    @workflow
    async def ship(ctx: Context, parcel: Parcel) -> None: ...

    @workflow
    async def echo(ctx: Context, data: dict) -> dict:
        await ctx.sleep(0.01)
        return data

    agent = relay(call("send", parcel=forged), send)
    async with connect(ship, echo, agent) as rt, http(rt) as client:
        assert "weight: Field required" in await rt.run(agent, "Go.")
        refused = await client.post("/runs", json={"agent": "ship", "input": forged})
        assert (refused.status_code, "weight: Field required" in refused.text) == (422, True)
        await client.post("/runs", json={"agent": "echo", "id": "r", "input": forged})
        assert json.dumps(await (await rt.get("r")).result()) == json.dumps(forged)
    assert "this" not in sys.modules
