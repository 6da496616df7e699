"""The ways in which Chat Completions servers differ."""

import pytest

from perdure.infrastructure.providers.pricing import Price
from perdure.kernel.core.content import ChatMessage, ToolUse
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, StopReason
from tests.providers.wires import CHAT, Call, ask, model_for, recorded, result, user
from tests.support.model_server import Status

STAND_IN = {"google": {"thought_signature": "skip_thought_signature_validator"}}
UNSIGNED = [user("Hi"), ChatMessage("assistant", (ToolUse("get_weather", {}, "c1"),)), result("c1", "Sunny")]


@pytest.fixture
def wire():
    return CHAT


def piece(arguments, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


FRAGMENTS = {
    "interleaved by index": [
        piece('{"n"', "f", index=0, id="a"),
        piece('{"n"', "f", index=1, id="b"),
        piece(":1}", index=0),
        piece(":2}", index=1),
    ],
    "no index": [piece('{"n"', "f", id="a"), piece(":1}"), piece('{"n":2}', "f", id="b")],
    "one index for all": [piece('{"n":1}', "f", index=0, id="a"), piece('{"n":2}', "f", index=0, id="b")],
    "no index and no id": [piece('{"n":1}', "f"), piece('{"n":2}', "f")],
    "no index and one id for all": [piece('{"n":1}', "f", id="a"), piece('{"n":2}', "f", id="a")],
    "name and id in every fragment": [
        piece('{"n"', "f", index=0, id="a"),
        piece(":1}", "f", index=0, id="a"),
        piece("", "f", index=0, id="a"),
        piece('{"n":2}', "f", index=1, id="b"),
    ],
    "parsed arguments": [piece({"n": 1}, "f", index=0), piece({"n": 2}, "f", index=1)],
}


@pytest.mark.parametrize("name", FRAGMENTS)
async def test_fragments_are_joined_into_the_right_calls_even_under_finish_reason_stop(server, model, name):
    server.answer(CHAT.stream([{"tool_calls": [fragment]} for fragment in FRAGMENTS[name]], "stop"))
    response = await ask(model)
    assert [(call.name, call.arguments) for call in response.blocks] == [("f", {"n": 1}), ("f", {"n": 2})]
    assert response.stop is StopReason.END


async def test_usage_is_asked_for_and_the_limit_goes_by_the_name_that_ollama_reads(server, model):
    server.answer(CHAT.reply("Hi"))
    await ask(model, options=GenerationOptions(max_tokens=99))
    assert server.requests[0].path == "/v1/chat/completions"
    assert (server.last["stream_options"], server.last["max_tokens"]) == ({"include_usage": True}, 99)


@pytest.mark.parametrize(("price", "cost"), [(Price(1, 1), None), (Price(0, 0), 0)])
async def test_a_reply_without_usage_has_an_unknown_cost_unless_the_model_is_free(server, price, cost):
    server.answer(CHAT.stream([{"content": "Hi"}], "stop", usage=None))
    assert (await ask(model_for(CHAT, server, price=price))).usage == Usage(cost=cost)


async def test_thinking_that_is_counted_only_in_the_total_is_output(server, model):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 150}
    server.answer(CHAT.stream([{"content": "Hi"}], "stop", usage))
    assert (await ask(model)).usage.output_tokens == 50


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_goes_back_under_the_name_that_it_came_by(server, model, field):
    server.answer(CHAT.stream([{field: "Hm"}, {field: "m."}, {"content": "Hi"}], "stop"), CHAT.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)), user("More"))
    assert server.last["messages"][2] == {"role": "assistant", "content": "Hi", field: "Hmm."}


async def test_geminis_signature_goes_back_on_its_call(server):
    model = model_for(CHAT, server, "gemini-3-pro")
    server.answer(CHAT.reply("", Call(), Call(id="b"), signature="sig"), CHAT.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)))
    signatures = [call.get("extra_content") for call in server.last["messages"][2]["tool_calls"]]
    assert signatures == [{"google": {"thought_signature": "sig"}}, None]


@pytest.mark.parametrize(("name", "signature"), [("gemini-3-pro", STAND_IN), ("llama", None)])
async def test_only_gemini_gets_a_stand_in_signature_on_a_call_that_it_did_not_make(server, name, signature):
    server.answer(CHAT.reply("Done"))
    await ask(model_for(CHAT, server, name), *UNSIGNED)
    assert server.last["messages"][2]["tool_calls"][0].get("extra_content") == signature


async def test_gemini_behind_an_alias_gets_the_stand_in_once_it_asks(server, model):
    server.answer(Status(400, [{"error": {"message": "Function call is missing a thought_signature"}}]))
    server.answer(CHAT.reply("Done"))
    await ask(model, *UNSIGNED)
    assert server.last["messages"][2]["tool_calls"][0]["extra_content"] == STAND_IN


async def test_a_refusal_and_a_filtered_reply_are_refusals(server, model):
    server.answer(CHAT.stream([{"refusal": "I cannot."}], "stop"), CHAT.stream([], "content_filter"))
    assert [(await ask(model)).stop for _ in range(2)] == [StopReason.REFUSAL] * 2


@pytest.mark.parametrize("reason", ["abort", "error"])
async def test_a_reply_that_the_server_gave_up_on_is_not_an_answer(server, model, reason):
    server.answer(CHAT.stream([{"content": "The answer is"}], reason))
    with pytest.raises(ModelError, match=reason) as caught:
        await ask(model)
    assert caught.value.retryable
