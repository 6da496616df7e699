"""Each value is validated once, where it enters, and what that gave is kept."""

import dataclasses
import json
from decimal import Decimal
from enum import StrEnum
from itertools import count
from typing import Annotated, TypedDict
from uuid import UUID, uuid4

import httpx
import numpy
import pandas
import pytest
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, SecretStr, computed_field

from perdure import (
    Agent,
    Caller,
    ConfigError,
    Conflict,
    Context,
    File,
    InvalidInput,
    NotExecuted,
    Retry,
    ToolContext,
    ToolFailed,
    tool,
    workflow,
)
from perdure.serving import Identity, create_app
from perdure.testing import FunctionModel, ScriptedModel, call, settle

Grams = Annotated[int, AfterValidator(lambda kilos: kilos * 1000)]


class Parcel(BaseModel):
    weight: Grams
    to: str = "Oslo"
    label: UUID = Field(default_factory=uuid4)
    route: str = Field(default="road", exclude=True)

    @computed_field
    @property
    def heavy(self) -> bool:
        return self.weight > 5000


@dataclasses.dataclass
class Letter:
    to: str
    label: str = dataclasses.field(default_factory=lambda: uuid4().hex)


def relay(request, *tools, **options):
    """An agent that makes one call, and answers with what it was shown."""
    model = FunctionModel(lambda messages: messages[-1].text if messages[-1].role == "tool" else request)
    return Agent("relay", model=model, tools=tools, **options)


def http(rt):
    app = create_app(rt, authenticate=lambda _: Identity("default", Caller("boss", trust="owner")))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test/v1")


async def test_data_is_validated_once_on_each_path_of_a_workflow(connect):
    async def weigh(weight: Grams) -> Parcel:
        return {"weight": weight // 1000}

    @workflow
    async def child(ctx: Context, weight: Grams) -> int:
        await ctx.sleep(0.01)
        return weight

    @workflow
    async def ship(ctx: Context, weight: Grams) -> list[int]:
        parcel = await ctx.call(weigh, 2)
        got = [weight, parcel.weight, await ctx.call(child, 3)]
        return [*got, await ctx.receive("more", Grams), await ctx.ask("And?", Grams)]

    async with connect(ship, child) as rt:
        run = await rt.start(ship, 1)
        await run.signal("more", 4)
        await rt.answer((await run.wait()).requests[0].id, 5)
        assert await run.result() == [1000, 2000, 3000, 4000, 5000]


@pytest.mark.parametrize("by_name", [False, True])
async def test_an_input_meets_its_validator_once_and_keeps_its_generated_defaults(connect, by_name):
    validations, labels = count(), set()

    @workflow
    async def ship(
        ctx: Context, parcel: Annotated[Parcel, AfterValidator(lambda p: (next(validations), p)[1])]
    ):
        labels.add(parcel.label)
        await ctx.receive("go")
        return parcel.weight

    async with connect(ship) as rt, connect(worker=False) as client:
        run = await client.start("ship" if by_name else ship, {"weight": 2}, id="r")
        await settle(rt)
        await run.signal("go")
        assert await run.result() == 2000
        assert (next(validations), len(labels)) == (1, 1)
        assert await rt.run(ship, {"weight": 2}, id="r") == 2000
        with pytest.raises(Conflict):
            await rt.start(ship, {"weight": 2000}, id="r")


async def test_a_restart_validates_its_input_once(connect):
    @workflow
    async def ship(ctx: Context, weight: Grams) -> int:
        await ctx.sleep(0.01)
        return weight if weight > 1000 else ctx.restart(7)

    async with connect(ship) as rt:
        assert await rt.run(ship, 1) == 7000


async def test_each_scheduled_run_and_each_follower_gets_the_value_that_was_given(connect, clock):
    seen = []

    async def note(parcel: Parcel) -> None:
        seen.append(parcel)

    @workflow
    async def ship(ctx: Context, parcel: Parcel) -> None:
        await ctx.call(note, parcel)

    by_air = Parcel(weight=3, route="air")
    async with connect(ship, clock=clock) as rt:
        await rt.follow(ship, "parcels")
        await rt.publish("parcels", by_air)
        await rt.schedule("daily", ship, {"weight": 2}, cron="0 9 * * *")
        for _ in range(2):
            await settle(rt)
            await clock.advance(86_400)
        await settle(rt)
    assert seen[0] == by_air
    assert [each.weight for each in seen[1:]] == [2000, 2000]
    assert seen[1].label != seen[2].label


async def test_an_answer_that_was_accepted_is_not_judged_again(connect):
    parsed = []

    class Quote(BaseModel):
        weight: Annotated[Grams, AfterValidator(lambda grams: parsed.append(grams) or grams)]

    agent = Agent("quoter", model=ScriptedModel(['{"weight": "heavy"}', '{"weight": 2}']), output=Quote)

    @workflow
    async def ask(ctx: Context) -> Quote:
        quote = await ctx.call(agent, "How much?")
        await ctx.sleep(0.01)
        return quote

    async with connect(ask, agent) as rt:
        assert (await rt.run(ask)).weight == 2000
    assert parsed == [2000]


async def test_the_approver_each_attempt_and_reconcile_get_the_same_arguments(connect):
    seen = []

    async def look(ctx: ToolContext, parcel: Parcel, batch: UUID) -> str:
        seen.append((parcel.weight, parcel.label, batch))
        raise NotExecuted

    @tool(approval=True, reconcile=look, quiet=0)
    async def send(
        ctx: ToolContext, parcel: Parcel, batch: Annotated[UUID, Field(default_factory=uuid4)]
    ) -> str:
        seen.append((parcel.weight, parcel.label, batch))
        if ctx.attempt == 1:
            raise TimeoutError
        return "sent"

    agent = relay(call("send", parcel={"weight": 2}), send, retries=Retry(initial=0.01))
    async with connect(agent) as rt:
        run = await rt.start(agent, "Go.")
        [request] = (await run.wait()).requests
        await rt.approve(request.id)
        assert await run.result() == "sent"
    assert len(seen) >= 3
    assert set(seen) == {(2000, request.arguments["parcel"]["label"], request.arguments["batch"])}


@pytest.mark.parametrize(
    "make", [lambda: Parcel(weight=1), lambda: Letter("Bergen")], ids=["model", "dataclass"]
)
async def test_a_retry_that_differs_only_in_a_generated_default_is_held(connect, make):
    sent = []

    async def send(item: Parcel | Letter, note: str) -> None:
        sent.append(item)
        raise KeyError("receipt")

    @workflow
    async def ship(ctx: Context) -> None:
        try:
            await ctx.call(send, make(), str(ctx.uuid()))
        except ToolFailed:
            await ctx.sleep(0.01)
            await ctx.call(send, make(), str(ctx.uuid()))

    async with connect(ship) as rt:
        state = await (await rt.start(ship)).wait()
    assert ([each.kind for each in state.requests], len(sent)) == (["doubt"], 1)


async def test_items_of_the_input_that_differ_only_in_their_generated_ids_are_not_retries(connect):
    sent = []

    async def send(letter: Letter) -> None:
        sent.append(letter)
        raise KeyError("receipt")

    @workflow
    async def ship(ctx: Context, letters: list[Letter]) -> int:
        failures = 0
        for letter in letters:
            try:
                await ctx.call(send, letter)
            except ToolFailed:
                failures += 1
        return failures

    letters = [Letter("Bergen"), Letter("Bergen")]
    async with connect(ship) as rt:
        assert (await (await rt.start(ship, letters)).wait()).status == "completed"
    assert sent == letters


async def test_an_edit_over_http_changes_only_what_was_edited(connect):
    sent = []
    Cents = Annotated[Decimal, AfterValidator(lambda dollars: dollars * 100)]

    @tool(approval=True)
    async def send(parcel: Parcel, fee: Cents, key: SecretStr, extra: Grams, photo: bytes) -> None:
        sent.append((parcel, fee, key.get_secret_value(), extra, photo))

    parcel = Parcel(weight=2, route="air")

    @workflow
    async def ship(ctx: Context) -> None:
        await ctx.call(send, parcel, Decimal(3), SecretStr("hunter2"), 1, b"old")

    async with connect(ship) as rt, http(rt) as client:
        run = await rt.start(ship)
        await run.wait()
        [request] = (await client.get("/requests")).json()["items"]
        edited = request["arguments"] | {"extra": 4, "photo": "/wA="}
        edited["parcel"]["to"] = "Tromsø"
        (
            await client.post(f"/requests/{request['id']}/approve", json={"arguments": edited})
        ).raise_for_status()
        await run.result()
    assert sent == [(parcel.model_copy(update={"to": "Tromsø"}), 300, "hunter2", 4000, b"\xff\0")]


async def test_bytes_and_files_come_over_http_as_base64(connect):
    class Scan(BaseModel):
        pages: list[bytes]
        cover: File

    async def scan() -> bytes:
        raise TimeoutError

    @workflow
    async def archive(ctx: Context, given: Scan) -> list[bytes]:
        later = [await ctx.receive("page", bytes), await ctx.ask("More?", bytes), await ctx.call(scan)]
        return [*given.pages, given.cover.data, *later]

    encoded = "/wA="
    cover = {"type": "file", "media_type": "application/pdf", "data": encoded}
    async with connect(archive) as rt, http(rt) as client:
        wrong = await client.post(
            "/runs", json={"agent": "archive", "input": {"pages": ["%"], "cover": cover}}
        )
        assert (wrong.status_code, "base64" in wrong.text) == (422, True)
        await client.post(
            "/runs", json={"agent": "archive", "id": "r", "input": {"pages": [encoded], "cover": cover}}
        )
        await client.post("/runs/r/signal", json={"name": "page", "value": encoded})
        run = await rt.get("r")
        for verb, body in [
            ("answer", {"value": encoded}),
            ("resolve", {"outcome": "done", "result": encoded}),
        ]:
            await settle(rt)
            [request] = (await run.wait()).requests
            (await client.post(f"/requests/{request.id}/{verb}", json=body)).raise_for_status()
        assert await run.result() == [b"\xff\0"] * 5
        assert (await client.get("/runs/r")).json()["output"] == [encoded] * 5


async def test_hidden_fields_are_shown_to_nobody_and_computed_ones_to_all(connect):
    class Account(Parcel):
        _pin: str = PrivateAttr("4711-pin")

    @tool(effect="read")
    async def find() -> Account:
        return Account(weight=6, route="secret-route")

    agent = relay(call("find"), find)
    async with connect(agent) as rt, http(rt) as client:
        run = await rt.start(agent, "Go.", id="r")
        assert json.loads(await run.result())["heavy"] is True
        events = [event.data async for event in run.events()]
        shown = f"{events} {await run.evidence()} {(await client.get('/runs/r/events')).text}"
    assert "heavy" in shown
    assert "secret-route" not in shown
    assert "4711-pin" not in shown


async def test_a_result_of_another_class_is_never_passed_off_as_the_annotated_one(connect):
    class Accepted(BaseModel):
        note: str

    class Declined(BaseModel):
        note: str

    async def screen() -> Accepted:
        return Declined(note="stolen")

    @workflow
    async def check(ctx: Context) -> str:
        return type(await ctx.call(screen)).__name__

    @workflow
    async def take(ctx: Context, verdict: Accepted) -> None: ...

    async with connect(check, take) as rt:
        assert await rt.run(check) == "dict"
        with pytest.raises(InvalidInput, match="a Declined in place of Accepted"):
            await rt.start(take, Declined(note="stolen"))


class Row(TypedDict):
    count: int
    due: str | None


async def test_numpy_and_pandas_give_plain_values(connect):
    async def report() -> list[Row]:
        return [{"count": numpy.int32(4), "due": pandas.NaT}, {"count": numpy.uint8(1), "due": pandas.NA}]

    @workflow
    async def read(ctx: Context) -> str:
        return repr(await ctx.call(report))

    async with connect(read) as rt:
        assert await rt.run(read) == "[{'count': 4, 'due': None}, {'count': 1, 'due': None}]"


async def test_enums_serve_as_names_and_in_metadata(connect):
    class Name(StrEnum):
        ANN = "ann"

    @workflow
    async def greet(ctx: Context) -> list[str]:
        return [ctx.caller.id, ctx.metadata["for"], await ctx.ask("Who?", to=Name.ANN)]

    async with connect(greet) as rt:
        run = await rt.start(greet, caller=Caller(Name.ANN), metadata={"for": Name.ANN})
        await rt.answer((await run.wait()).requests[0].id, "me", by=Caller("ann", "owner"))
        assert await run.result() == ["ann", "ann", "me"]


def test_a_type_that_cannot_be_stored_is_refused_at_definition():
    class Session(BaseModel):
        _client: httpx.Client = PrivateAttr()

    async def frame() -> pandas.DataFrame: ...
    async def sessions(ctx: Context) -> list[Session]: ...

    with pytest.raises(ConfigError, match=r"The result of tool frame .* DataFrame"):
        tool(frame)
    with pytest.raises(ConfigError, match=r"The output of workflow sessions .* Client"):
        workflow(sessions)


async def test_another_agent_under_a_registered_name_is_refused(connect):
    old, new = (Agent("clerk", model=ScriptedModel([text])) for text in ("old", "new"))

    @workflow
    async def delegate(ctx: Context) -> str:
        return await ctx.call(new, "Hi")

    async with connect(old, delegate) as rt:
        for start in (rt.run(new, "Hi"), rt.schedule("daily", new, "Hi", cron="0 9 * * *")):
            with pytest.raises(ConfigError, match="another agent named clerk"):
                await start
        assert "another agent named clerk" in (await (await rt.start(delegate)).wait()).reason
        assert await rt.run("clerk", "Hi") == "old"
