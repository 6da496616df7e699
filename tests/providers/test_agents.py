"""Each wire format under a real runtime on SQLite."""

from contextlib import aclosing
from decimal import Decimal

import pytest
from pydantic import BaseModel

import perdure
from perdure import Agent, RunFailed, tool
from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.usage import Usage
from perdure.testing import ManualClock
from tests.providers.wires import KEY, Call, configure, model_for
from tests.support.model_server import Status, Stream


class Forecast(BaseModel):
    city: str
    degrees: int


async def first(events, kind):
    async with aclosing(events):
        async for event in events:
            if event.kind == kind:
                return event
    pytest.fail(f"The run ended without {kind}.")


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/agents.db"


@pytest.fixture
def asked():
    return []


@pytest.fixture
def forecaster(wire, server, asked):
    """Makes the agent anew each time, as another process would."""

    def make(*, approval=False, **options) -> Agent:
        @tool(approval=approval)
        async def get_weather(city: str) -> str:
            """Look the weather up."""
            asked.append(city)
            return f"Sunny in {city}"

        model = model_for(wire, server, price=Price(1, 10, cache_read=0))
        return Agent("forecaster", **{"model": model, "tools": [get_weather]} | options)

    return make


async def test_a_tool_call_and_its_answer_add_up_in_usage_and_cost(wire, server, url, forecaster, asked):
    server.answer(wire.reply("", Call()), wire.reply("It is sunny."))
    agent = forecaster()
    async with perdure.connect(url, agents=[agent]) as rt:
        run = await rt.start(agent, "Weather in Paris?")
        assert await run.result() == "It is sunny."
        assert (await run.state()).usage == Usage(200, 20, 120, 0, pytest.approx(280 / 1e6))
    assert asked == ["Paris"]
    assert wire.check(server.last) == ["label_1"] and b"Sunny in Paris" in server.requests[-1].raw


async def test_a_model_named_by_a_string_is_resolved_by_the_factory(
    wire, server, url, forecaster, monkeypatch
):
    configure(monkeypatch, wire, server)
    server.answer(wire.reply("Hello"))
    agent = forecaster(model=f"{wire.provider}:{wire.name}")
    async with perdure.connect(url, agents=[agent]) as rt:
        assert await rt.run(agent, "Hi") == "Hello"


async def test_typed_output_is_asked_for_and_repaired(wire, server, url, forecaster):
    server.answer(wire.reply('{"city": "Paris"}'), wire.reply('{"city": "Paris", "degrees": 21}'))
    agent = forecaster(output=Forecast, tools=[])
    async with perdure.connect(url, agents=[agent]) as rt:
        assert await rt.run(agent, "Weather in Paris?") == Forecast(city="Paris", degrees=21)
    assert wire.enforced(server.last)["required"] == ["city", "degrees"]
    wire.check(server.last)


async def test_typed_output_that_cannot_be_enforced_is_asked_for_in_words(wire, server, url, forecaster):
    server.answer(wire.reply('{"Paris": 21}'))
    async with perdure.connect(url, agents=[forecaster(output=dict[str, int])]) as rt:
        assert await rt.run("forecaster", "Degrees by city?") == {"Paris": 21}
    assert wire.enforced(server.last) is None and b"additionalProperties" in server.requests[0].raw


@pytest.mark.parametrize("edit", [None, {"city": "Rome"}])
async def test_a_signature_survives_an_approval_and_a_restart(wire, server, url, forecaster, asked, edit):
    server.answer(wire.reply("Looking", Call(), signature="SIGNED"), wire.reply("Sunny."), wire.reply("Bye."))
    async with perdure.connect(url, agents=[forecaster(approval=True)]) as rt:
        run = await rt.start("forecaster", "Weather in Paris?", thread="ann")
        [request] = (await run.wait()).requests
    async with perdure.connect(url, agents=[forecaster(approval=True)]) as rt:
        await rt.approve(request.id, arguments=edit)
        assert await (await rt.get(run.id)).result() == "Sunny."
        assert await rt.run("forecaster", "Thanks", thread="ann") == "Bye."
    assert asked == ["Rome" if edit else "Paris"]
    one, two, three = (request.raw for request in server.requests)
    assert b"SIGNED" in two
    assert two.startswith(one.removesuffix(b"]}")) and three.startswith(two.removesuffix(b"]}"))


async def test_a_deploy_that_changes_the_instructions_drops_the_signature(wire, server, url, forecaster):
    server.answer(wire.reply("", Call(), signature="SIGNED"), wire.reply("Sunny."))
    async with perdure.connect(url, agents=[forecaster(approval=True)]) as rt:
        run = await rt.start("forecaster", "Weather in Paris?")
        [request] = (await run.wait()).requests
    async with perdure.connect(url, agents=[forecaster(approval=True, instructions="Be brief.")]) as rt:
        await rt.approve(request.id)
        assert await (await rt.get(run.id)).result() == "Sunny."
    wire.check(server.last)
    assert b"SIGNED" not in server.requests[-1].raw


async def test_retry_after_is_honoured_on_a_timer_that_outlives_the_runtime(wire, server, url, forecaster):
    server.answer(Status(429, "Slow down", {"retry-after": "300"}), wire.reply("Hello"))
    clock = ManualClock()
    async with perdure.connect(url, agents=[forecaster()], clock=clock) as rt:
        run = await rt.start("forecaster", "Hi")
        retry = await first(run.events(), "model.retrying")
    assert retry.data["until"] == pytest.approx(clock.now() + 300, abs=0.01)
    assert len(server.requests) == 1
    async with perdure.connect(url, agents=[forecaster()], clock=clock) as rt:
        await clock.advance(301)
        assert await (await rt.get(run.id)).result() == "Hello"


async def test_an_exhausted_quota_fails_the_run_at_once_and_stores_no_key(server, url, forecaster, tmp_path):
    server.answer(Status(429, {"error": {"code": "insufficient_quota", "message": f"{KEY} has no credit"}}))
    async with perdure.connect(url, agents=[forecaster()]) as rt:
        with pytest.raises(RunFailed) as caught:
            await rt.run("forecaster", "Hi")
    assert caught.value.code == "quota_exhausted" and len(server.requests) == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("raw", "cut", "told"),
    [('{"city": "Paris"}', True, b"cut off"), ('{"city": "Pa', True, b"cut off"), ("{city}", False, b"JSON")],
)
async def test_a_cut_off_or_malformed_call_never_runs(wire, server, url, forecaster, asked, raw, cut, told):
    server.answer(wire.reply("", Call(raw=raw), cut=cut), wire.reply("Sorry."))
    async with perdure.connect(url, agents=[forecaster()]) as rt:
        assert await rt.run("forecaster", "Weather in Paris?") == "Sorry."
    assert asked == []
    assert wire.check(server.last) == ["label_1"] and told in server.requests[-1].raw


async def test_a_call_in_a_stream_that_ended_early_never_runs(wire, server, url, forecaster, asked):
    server.answer(Stream(wire.without_end(wire.reply("Half", Call()))), wire.reply("Whole"))
    async with perdure.connect(url, agents=[forecaster(retries=perdure.Retry(initial=0.01))]) as rt:
        assert await rt.run("forecaster", "Weather in Paris?") == "Whole"
    assert asked == [] and server.requests[0].raw == server.requests[1].raw


async def test_calls_that_share_a_providers_id_are_approved_and_answered_apart(
    wire, server, url, forecaster, asked
):
    server.answer(
        wire.reply("", Call(id="same"), Call(raw='{"city": "Rome"}', id="same")), wire.reply("Done")
    )
    async with perdure.connect(url, agents=[forecaster(approval=True)]) as rt:
        run = await rt.start("forecaster", "Weather in Paris and Rome?")
        opened = await first(run.events(), "request.opened")
        await first(run.events(after=opened.seq), "request.opened")
        requests = {request.arguments["city"]: request.id for request in await rt.requests()}
        await rt.approve(requests["Rome"])
        await rt.deny(requests["Paris"])
        assert await run.result() == "Done"
    assert asked == ["Rome"] and len(wire.check(server.last)) == 2


async def test_a_thread_goes_on_after_a_cancel_in_the_middle_of_a_reply(wire, server, url, forecaster):
    server.answer(
        Stream(wire.without_end(wire.reply("Once upon", signature="sig")), "silent"), wire.reply("Fine")
    )
    async with perdure.connect(url, agents=[forecaster()]) as rt:
        run = await rt.start("forecaster", "Tell a story", thread="ann")
        await first(run.stream(), "text.delta")
        await run.cancel()
        assert await rt.run("forecaster", "Never mind", thread="ann") == "Fine"
    wire.check(server.last)
    assert b"Once" in server.requests[-1].raw


def test_an_agent_defined_once_can_be_run_twice_from_a_script(wire, server, url, forecaster):
    server.answer(wire.reply("One"), wire.reply("Two"))
    agent = forecaster()
    assert [perdure.run(agent, "Hi", url) for _ in range(2)] == ["One", "Two"]


async def test_a_long_number_in_a_call_reaches_a_decimal_whole(wire, server):
    paid = []

    async def pay(amount: Decimal, rate: float) -> None:
        paid.append((amount, rate))

    long = "12345678901234567.89"
    asked = Call(name="pay", raw=f'{{"amount": {long}, "rate": {long}}}')
    server.answer(wire.reply("", asked), wire.reply("Paid."))
    agent = Agent("clerk", model=model_for(wire, server), tools=[pay])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, "Pay.")
    assert paid == [(Decimal(long), float(long))]
