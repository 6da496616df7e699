"""Pydantic AI's models as an agent's model, through their own SDKs."""

import base64
import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

import perdure
from perdure import Agent, Retry, Router, tool
from perdure.infrastructure.providers.anthropic import Price
from perdure.infrastructure.providers.pydantic_ai import PydanticAIModel
from perdure.kernel.core.content import Image
from perdure.kernel.core.errors import ModelError
from perdure.kernel.llm.client import GenerationOptions, StopReason
from tests.providers.wires import (
    CHAT,
    KEY,
    MESSAGES,
    RESPONSES,
    Call,
    ask,
    pydantic_ai_model,
    recorded,
    result,
    user,
)
from tests.support.model_server import Status, Stream

pytestmark = pytest.mark.slow  # importing Pydantic AI takes seconds
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)


@tool(effect="read")
async def get_weather(city: str) -> str:
    """Look the weather up."""
    return f"Sunny in {city}"


def in_full(wire, stream: Stream) -> Stream:
    """The stream with the fields that a real server also sends, and that typed readers need."""
    events = json.loads(json.dumps(stream.events))
    items = {}
    for event in events:
        if wire is CHAT and isinstance(event, dict):
            event |= {"id": "c", "created": 1, "model": wire.name, "object": "chat.completion.chunk"}
            if usage := event.get("usage"):
                usage["total_tokens"] = 110
        elif wire is MESSAGES and "message" in event:
            event["message"] |= {"id": "m", "model": wire.name, "role": "assistant", "type": "message"}
        elif wire is RESPONSES:
            items = event.get("item", items)
            if "response" in event:
                event["response"] |= {"id": "r", "model": wire.name, "created_at": 1}
            if event["type"] == "response.output_text.delta":
                event |= {"item_id": items["id"], "content_index": 0}
            if event["type"] == "response.output_item.added" and "arguments" in items:
                items["arguments"] = Call().raw
    return replace(stream, events=events)


async def test_an_agent_thinks_calls_a_tool_and_is_retried(wire, server):
    theirs = pydantic_ai_model(wire, server)
    server.answer(Status(503, "Down"), in_full(wire, wire.reply("", Call(), signature="SIGNED")))
    server.answer(in_full(wire, wire.reply("Sunny.")))
    agent = Agent("a", model=theirs, instructions="Be brief.", tools=[get_weather], retries=Retry(initial=0))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "Weather?")
        assert await run.result() == "Sunny."
        usage = (await run.state()).usage
        kinds = [event.kind async for event in run.events()]
    assert kinds.count("model.retrying") == 1 and len(server.requests) == 3
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (200, 120, 20)
    assert (usage.cost is None) if wire is CHAT else usage.cost > 0
    sent = json.dumps(server.last)
    assert "Be brief." in sent and "Sunny in Paris" in sent
    assert ("Let me see." if wire is CHAT else "SIGNED") in sent
    assert list(wire.tools(server.last)) == ["get_weather"]
    assert not theirs.client.is_closed()


async def test_an_agent_of_its_own_does_the_same_as_a_guest_and_goes_on_in_its_thread(wire, server):
    import pydantic_ai

    theirs = pydantic_ai.Agent(pydantic_ai_model(wire, server), tools=[get_weather.fn])
    server.answer(Status(503, f"Down {KEY}"), in_full(wire, wire.reply("", Call(), signature="SIGNED")))
    server.answer(in_full(wire, wire.reply("Sunny.")), in_full(wire, wire.reply("Yes.")))
    guest = perdure.durable(theirs, name="a", retries=Retry(initial=0))
    async with perdure.connect("memory://", agents=[guest]) as rt:
        run = await rt.start(guest, "Weather?", thread="t")
        assert await run.result() == "Sunny."
        usage = (await run.state()).usage
        (retry,) = [event.data async for event in run.events() if event.kind == "model.retrying"]
        assert await rt.run(guest, "Sure?", thread="t") == "Yes."
    assert "Down" in retry["message"] and KEY not in retry["message"]
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (200, 120, 20)
    assert (usage.cost is None) if wire is CHAT else usage.cost > 0
    sent = json.dumps(server.last)
    assert "Sunny in Paris" in sent and ("Let me see." if wire is CHAT else "SIGNED") in sent


async def test_text_is_streamed_and_options_and_images_are_sent(wire, server):
    model = PydanticAIModel(pydantic_ai_model(wire, server), price=Price(1, 1))
    server.answer(in_full(wire, wire.reply("", Call())), in_full(wire, wire.reply("Sunny.")))
    reply, _ = recorded(await ask(model))
    image = Image(PNG, "image/png")
    pieces = []
    options = GenerationOptions(max_tokens=77, extra={"user_tag": "x"})
    thread = user("Hi"), reply, result(reply.calls[0].id, "See", image), user("And", image)
    response = await ask(model, *thread, on_text=pieces.append, options=options)
    assert pieces == ["Sun", "ny."] and response.usage.cost == pytest.approx(110e-6)
    assert 77 in server.last.values() and server.last["user_tag"] == "x"
    assert json.dumps(server.last).count(base64.b64encode(PNG).decode()) == 2
    assert wire is not MESSAGES or "cache_control" in json.dumps(server.last)


async def test_a_call_that_is_cut_off_does_not_run(wire, server):
    model = PydanticAIModel(pydantic_ai_model(wire, server))
    server.answer(
        in_full(wire, Stream(wire.without_end(wire.reply("", Call()))[: -1 if wire is MESSAGES else None]))
    )
    with pytest.raises(ModelError) as caught:
        await ask(model)
    assert caught.value.code == "model_unavailable"
    server.answer(in_full(wire, wire.reply("", Call(), cut=True)))
    response = await ask(model)
    assert response.stop is StopReason.LENGTH and response.blocks[-1].arguments is None


@pytest.mark.parametrize(
    ("status", "message", "code", "retry_after"),
    [
        (429, "Slow down", "rate_limited", 7),
        (401, f"Bad key {KEY}", "model_auth", None),
        (400, "prompt is too long: maximum context length", "context_overflow", None),
        (402, "Pay up", "quota_exhausted", None),
        (404, "No such model", "model_error", None),
    ],
)
async def test_a_refusal_has_our_code_and_is_sent_once(wire, server, status, message, code, retry_after):
    server.answer(Status(status, {"error": {"message": message}}, {"retry-after": "7"}))
    with pytest.raises(ModelError) as caught:
        await ask(PydanticAIModel(pydantic_ai_model(wire, server)))
    assert (caught.value.code, caught.value.retry_after, len(server.requests)) == (code, retry_after, 1)
    assert KEY not in str(caught.value)


async def test_an_overload_or_a_silence_in_mid_stream_is_an_outage(wire, server):
    model = PydanticAIModel(pydantic_ai_model(wire, server))
    begun = in_full(wire, wire.reply("Hello")).events[:2]
    server.answer(Stream([*begun, wire.overloaded()]), Stream(begun, "silent"))
    for each in (model, PydanticAIModel(pydantic_ai_model(wire, server), timeout=0.3)):
        with pytest.raises(ModelError) as caught:
            await ask(each)
        assert caught.value.code == "model_unavailable" and caught.value.retryable


async def test_thinking_that_is_refused_is_left_out(server):
    model = PydanticAIModel(pydantic_ai_model(MESSAGES, server))
    refusal = Status(400, {"error": {"message": "Invalid `signature` in `thinking` block"}})
    server.answer(in_full(MESSAGES, MESSAGES.reply("", Call(), signature="SIGNED")), refusal)
    server.answer(in_full(MESSAGES, MESSAGES.reply("Hi")))
    await ask(model, user("Hi"), *recorded(await ask(model)))
    assert [b"SIGNED" in request.raw for request in server.requests] == [False, True, False]


class Forecast(BaseModel):
    sky: str


async def test_typed_output_is_enforced(wire, server):
    server.answer(in_full(wire, wire.reply('{"sky": "clear"}')))
    agent = Agent("a", model=pydantic_ai_model(wire, server), output=Forecast)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "Weather?") == Forecast(sky="clear")
    assert list(wire.enforced(server.last)["properties"]) == ["sky"]


async def test_a_router_or_a_function_can_choose_one_and_it_need_not_stream(server):
    from pydantic_ai.messages import ModelResponse, TextPart
    from pydantic_ai.models import Model
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.function import FunctionModel

    class Whole(Model):
        model_name = system = "whole"

        async def request(self, *arguments):
            return ModelResponse([TextPart("Whole")])

    spare = FunctionModel(lambda messages, info: ModelResponse([TextPart("Spare")]))
    down = FallbackModel(pydantic_ai_model(CHAT, server), pydantic_ai_model(MESSAGES, server))
    server.answer(Status(503, "Down"), Status(503, "Down"))
    agents = [
        Agent("routed", model=Router(down, fallbacks=[spare])),
        Agent("chosen", model=lambda meta: Whole()),
    ]
    async with perdure.connect("memory://", agents=agents) as rt:
        assert [await rt.run(agent, "Hi") for agent in agents] == ["Spare", "Whole"]
    assert len(server.requests) == 2
