"""What every format does with a reply, whole or not."""

import asyncio
import json

import pytest

from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.content import Reasoning, Text
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, StopReason
from tests.providers.wires import CHAT, KEY, MESSAGES, RESPONSES, Call, ask, model_for
from tests.support.model_server import Status, Stream


async def test_text_is_passed_on_and_thinking_is_not(wire, server, model):
    server.answer(wire.reply("Hello there", signature="sig"))
    pieces = []
    response = await ask(model, on_text=pieces.append)
    assert "".join(pieces) == "Hello there"  # deltas that are read together are passed on together
    assert [(type(block), block.text) for block in response.blocks] == [
        (Reasoning, "Let me see."),
        (Text, "Hello there"),
    ]
    assert response.stop is StopReason.END
    assert server.last["stream"] is True
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert server.requests[0].headers["content-type"] == "application/json"


async def test_parallel_calls_keep_their_order_and_the_providers_id_is_only_a_label(wire, server, model):
    server.answer(wire.reply("", Call(id="a"), Call("now", "", id="b")))
    calls = (await ask(model)).blocks
    assert [(call.name, call.arguments, call.id, call.origin.data["id"]) for call in calls] == [
        ("get_weather", {"city": "Paris"}, "", "a"),
        ("now", {}, "", "b"),
    ]
    json.dumps([call.origin.data for call in calls])


@pytest.mark.parametrize("raw", ['{"a":1,"b":"hel', '{"a": 1}', ""])
async def test_a_call_cut_off_by_the_token_limit_has_no_arguments(wire, server, model, raw):
    server.answer(wire.reply("", Call(raw=raw), cut=True))
    response = await ask(model)
    assert response.stop is StopReason.LENGTH
    assert [(call.arguments, call.raw) for call in response.blocks] == [(None, raw)]


async def test_arguments_that_are_no_json_object_are_kept_as_text_and_never_replaced(wire, server, model):
    texts = ["{city: Paris}", "[1]", "null", '{"n": NaN}', '{"n": 1e999}', '{}{"n": 1}', "[" * 100_000]
    server.answer(wire.reply("", *(Call(raw=raw, id=f"c{n}") for n, raw in enumerate(texts))))
    assert [(call.arguments, call.raw) for call in (await ask(model)).blocks] == [
        (None, raw) for raw in texts
    ]


@pytest.mark.parametrize("end", ["clean", "broken", "silent"])
async def test_a_stream_that_stops_before_its_last_event_is_a_retryable_failure(wire, server, end):
    server.answer(Stream(wire.without_end(wire.reply("All done", Call())), end))
    with pytest.raises(ModelError) as caught:
        await ask(model_for(wire, server, timeout=0.3 if end == "silent" else 60))
    assert (caught.value.code, caught.value.retryable) == ("model_unavailable", True)


async def test_an_error_in_the_middle_of_a_stream_is_a_retryable_failure(wire, server, model):
    server.answer(Stream([*wire.without_end(wire.reply("Half")), wire.overloaded()]))
    with pytest.raises(ModelError, match="Overloaded") as caught:
        await ask(model)
    assert (caught.value.code, caught.value.retryable) == ("model_unavailable", True)


@pytest.mark.parametrize(
    "answer",
    [
        Status(200, "<html>Welcome</html>"),
        Stream(["event: message_start\ndata: {not json"]),
        Stream(["event: message_start\ndata: [1]"]),
        Stream([{"type": "content_block_delta", "choices": 3}]),
    ],
)
async def test_nonsense_under_status_200_is_a_model_error(server, model, answer):
    server.answer(answer)
    with pytest.raises(ModelError, match="base URL"):
        await ask(model)


async def test_an_error_of_the_listener_is_not_blamed_on_the_model(wire, server, model):
    server.answer(wire.reply("Hello"))
    with pytest.raises(KeyError):
        await ask(model, on_text={}.__getitem__)


async def test_cancelling_a_call_hangs_up_so_that_the_provider_stops_generating(wire, server, model):
    server.answer(Stream(wire.without_end(wire.reply("Hello")), "silent"))
    speaking = asyncio.Event()
    task = asyncio.create_task(ask(model, on_text=lambda text: speaking.set()))
    await speaking.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await asyncio.to_thread(server.hung_up.wait, 30)


async def test_input_tokens_include_the_cache_and_a_given_price_overrides_the_list(wire, server):
    server.answer(wire.reply("Hi"))
    response = await ask(model_for(wire, server, price=Price(2, 10, cache_read=0.5)))
    assert response.usage == Usage(100, 10, 60, 0, pytest.approx((40 * 2 + 60 * 0.5 + 10 * 10) / 1e6))


@pytest.mark.parametrize(
    ("wire", "dollars"),
    [(MESSAGES, 40 * 3 + 60 * 0.3 + 10 * 15), (RESPONSES, 40 * 0.75 + 60 * 0.075 + 10 * 4.5)],
)
async def test_a_listed_model_is_priced_with_its_cache_discount(wire, server, model, dollars):
    server.answer(wire.reply("Hi"))
    assert (await ask(model)).usage.cost == pytest.approx(dollars / 1e6)


async def test_an_unlisted_model_has_an_unknown_cost_and_is_not_free(wire, server):
    server.answer(wire.reply("Hi"))
    assert (await ask(model_for(wire, server, "unheard-of"))).usage == Usage(100, 10, 60, 0, None)


async def test_a_listed_name_on_an_unlisted_server_has_an_unknown_cost(server):
    server.answer(CHAT.reply("Hi"))
    assert (await ask(model_for(CHAT, server, RESPONSES.name))).usage.cost is None


async def test_extra_options_are_merged_into_the_body(server):
    server.answer(RESPONSES.reply("Hi"))
    options = GenerationOptions(
        effort="low", temperature=0, extra={"reasoning": {"summary": "auto"}, "top_p": 1}
    )
    await ask(model_for(RESPONSES, server), options=options)
    assert server.last["reasoning"] == {"effort": "low", "summary": "auto"}
    assert (server.last["temperature"], server.last["top_p"]) == (0, 1)


async def test_extra_options_that_are_not_json_fail_for_good_and_send_nothing(server, model):
    with pytest.raises(ModelError, match="options") as caught:
        await ask(model, options=GenerationOptions(extra={"seed": object()}))
    assert not caught.value.retryable and not server.requests


def test_one_model_serves_successive_event_loops_and_closes_its_sockets_with_each(wire, server):
    model = model_for(wire, server)
    for word in ("one", "two"):
        server.answer(wire.reply(word))
        server.hung_up.clear()
        assert asyncio.run(ask(model)).blocks[0].text == word
        assert server.hung_up.wait(30)


async def test_calls_share_a_connection_until_the_model_is_closed_and_it_still_works_after(
    wire, server, model
):
    server.answer(*[wire.reply("Hi")] * 3)
    await ask(model)
    await ask(model)
    await model.aclose()
    assert await asyncio.to_thread(server.hung_up.wait, 30)
    await ask(model)
    first, second, _ = (request.client_port for request in server.requests)
    assert first == second


async def test_many_first_calls_at_once_all_succeed(wire, server, model):
    server.answer(*[wire.reply("Hi")] * 20)
    responses = await asyncio.gather(*(ask(model) for _ in range(20)))
    assert {response.blocks[0].text for response in responses} == {"Hi"}
