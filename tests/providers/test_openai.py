"""What only the Responses format does."""

import pytest

from perdure.kernel.llm.client import GenerationOptions, StopReason
from tests.providers.wires import RESPONSES, Call, ask, recorded, user
from tests.support.model_server import Stream

CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "now", "arguments": "{}"}


@pytest.fixture
def wire():
    return RESPONSES


async def test_nothing_is_stored_and_tools_are_flat_and_not_strict(server, model):
    server.answer(RESPONSES.reply("Hi"))
    await ask(model, options=GenerationOptions(max_tokens=99))
    assert server.requests[0].path == "/v1/responses"
    assert (server.last["store"], server.last["max_output_tokens"]) == (False, 99)
    assert (server.last["tools"][0]["name"], server.last["tools"][0]["strict"]) == ("get_weather", False)


async def test_every_item_goes_back_in_order_with_its_phase_and_whole_encrypted_content(server, model):
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "whole"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}},
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "status": "completed",
            "phase": "commentary",
            "content": [{"type": "output_text", "text": "Looking", "annotations": []}],
        },
        CALL,
    ]
    server.answer(RESPONSES.stream(items), RESPONSES.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)))
    answer = {"type": "function_call_output", "call_id": "call_1", "output": "Sunny"}
    assert server.last["input"][1:] == [*items, answer]


async def test_a_message_keeps_its_phase_but_not_its_id_when_its_reasoning_is_dropped(server, model):
    server.answer(RESPONSES.reply("Looking", Call(), signature="sig"), RESPONSES.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)), system="Changed")
    assert server.last["input"][1]["phase"] == "commentary"
    assert not any("id" in item for item in server.last["input"])


async def test_reasoning_that_is_only_an_id_is_not_sent_back_and_neither_are_its_siblings_ids(server, model):
    server.answer(RESPONSES.stream([{"type": "reasoning", "id": "rs_1", "summary": []}, CALL]))
    server.answer(RESPONSES.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)))
    assert RESPONSES.check(server.last) == ["call_1"]
    assert not any("id" in item for item in server.last["input"])


async def test_a_call_that_was_begun_and_never_finished_has_no_arguments(server, model):
    begun = {"type": "response.output_item.added", "item": CALL | {"arguments": ""}}
    server.answer(Stream([begun, {"type": "response.completed", "response": {"output": []}}]))
    response = await ask(model)
    assert response.blocks[0].arguments is None and response.usage.cost is None


async def test_a_reply_that_spent_its_whole_limit_is_cut_off_whatever_the_server_calls_it(server, model):
    server.answer(RESPONSES.reply("", Call(raw="")))
    response = await ask(model, options=GenerationOptions(max_tokens=10))
    assert (response.stop, response.blocks[0].arguments) == (StopReason.LENGTH, None)


async def test_a_refusal_and_a_filtered_reply_are_refusals(server, model):
    refusal = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "refusal", "refusal": "I cannot."}],
    }
    server.answer(RESPONSES.stream([refusal]), RESPONSES.stream([CALL], "content_filter"))
    refused, filtered = await ask(model), await ask(model)
    assert (refused.stop, refused.blocks[0].text) == (StopReason.REFUSAL, "I cannot.")
    assert (filtered.stop, filtered.blocks[0].arguments) == (StopReason.REFUSAL, None)
