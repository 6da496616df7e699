"""What only the Messages format does."""

import pytest

from perdure.kernel.core.content import ProviderPart
from perdure.kernel.core.errors import ModelError
from perdure.kernel.core.usage import Usage
from perdure.kernel.llm.client import GenerationOptions, StopReason
from tests.providers.wires import MESSAGES, Call, ask, model_for, recorded, user

CALL = (
    {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {}},
    [{"type": "input_json_delta", "partial_json": '{"city": "Paris"}'}],
)
TEXT = ({"type": "text", "text": ""}, [{"type": "text_delta", "text": "Hi"}])


@pytest.fixture
def wire():
    return MESSAGES


async def test_empty_and_redacted_thinking_go_back_unchanged_and_in_order(server, model):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "s1"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Looking"},
        {"type": "thinking", "thinking": " a\0b\n", "signature": "s2", "unheard_of": [1]},
        {
            "type": "tool_use",
            "id": "toolu_1",
            "name": "now",
            "input": {"z": 1, "a": 2},
            "caller": {"type": "direct"},
        },
    ]
    server.answer(MESSAGES.stream([(block, []) for block in blocks], "tool_use"), MESSAGES.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)))
    assert server.last["messages"][1]["content"] == blocks


async def test_thinking_is_kept_across_a_change_of_model_or_token_limit(server, model):
    server.answer(MESSAGES.reply("", Call(), signature="SIGNED"), MESSAGES.reply("Done"))
    thread = [user("Hi"), *recorded(await ask(model))]
    options = GenerationOptions(max_tokens=5, cache=False)
    await ask(model_for(MESSAGES, server, "claude-opus-5-6"), *thread, options=options)
    assert b"SIGNED" in server.requests[-1].raw


async def test_a_paused_turn_goes_back_whole_and_its_server_tool_is_never_answered(server, model):
    search = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
    citation = {"type": "web_search_result_location", "encrypted_index": "e"}
    blocks = [
        (TEXT[0], [*TEXT[1], {"type": "citations_delta", "citation": citation}]),
        (search, [{"type": "input_json_delta", "partial_json": '{"query": "q"}'}]),
    ]
    server.answer(MESSAGES.stream(blocks, "pause_turn"), MESSAGES.reply("Done"))
    response = await ask(model)
    assert response.stop is StopReason.PAUSE and isinstance(response.blocks[-1], ProviderPart)
    await ask(model, user("Hi"), *recorded(response))
    assert server.last["messages"][-1] == {
        "role": "assistant",
        "content": [
            {"type": "text", "text": "Hi", "citations": [citation]},
            search | {"input": {"query": "q"}},
        ],
    }


@pytest.mark.parametrize("reason", ["end_turn", "refusal", "model_context_window_exceeded"])
async def test_a_call_has_arguments_only_under_the_stop_reason_tool_use(server, model, reason):
    server.answer(MESSAGES.stream([CALL], reason))
    assert (await ask(model)).blocks[0].arguments is None


async def test_a_refusal_under_status_200_is_reported_with_its_explanation(server, model):
    server.answer(MESSAGES.stream([], "refusal", stop_details={"type": "refusal", "explanation": "Unsafe."}))
    response = await ask(model)
    assert (response.stop, response.blocks[0].text) == (StopReason.REFUSAL, "Unsafe.")


async def test_a_full_context_window_is_a_cut_off_reply(server, model):
    server.answer(MESSAGES.stream([TEXT], "model_context_window_exceeded"))
    assert (await ask(model)).stop is StopReason.LENGTH


@pytest.mark.parametrize("reason", ["schema_enforcement_failed", "unheard_of", None])
async def test_a_reply_without_a_usable_stop_reason_is_discarded_with_its_calls(server, model, reason):
    server.answer(MESSAGES.stream([CALL], reason))
    with pytest.raises(ModelError) as caught:
        await ask(model)
    assert caught.value.retryable


async def test_usage_is_overwritten_not_added_and_long_cache_writes_cost_more(server, model):
    counts = {"input_tokens": 5, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
    usage = counts | {"output_tokens": 3, "cache_creation": {"ephemeral_1h_input_tokens": 10}}
    server.answer(MESSAGES.stream([TEXT], "end_turn", usage | {"service_tier": "standard"}))
    dollars = 5 * 3 + 60 * 0.3 + 20 * 3.75 + 10 * 6 + 10 * 15
    assert (await ask(model)).usage == Usage(95, 10, 60, 30, pytest.approx(dollars / 1e6))


async def test_options_take_the_forms_that_the_api_accepts(server, model):
    server.answer(MESSAGES.reply("Hi"))
    await ask(model, options=GenerationOptions(temperature=0, effort="high", max_tokens=64_000))
    assert server.requests[0].path == "/v1/messages"
    assert not server.last.keys() & {"temperature", "thinking"}
    assert (server.last["output_config"], server.last["max_tokens"]) == ({"effort": "high"}, 64_000)


async def test_the_instructions_and_the_thread_are_cached_unless_that_is_turned_off(server, model):
    server.answer(*[MESSAGES.reply("Hi")] * 2)
    await ask(model)
    assert server.last["cache_control"] == server.last["system"][0]["cache_control"] == {"type": "ephemeral"}
    await ask(model, options=GenerationOptions(cache=False))
    assert b"cache_control" not in server.requests[-1].raw


async def test_a_step_with_many_calls_still_finds_the_previous_steps_cache(server, model):
    server.answer(MESSAGES.reply("", *(Call(id=f"c{n}") for n in range(12))), MESSAGES.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)))
    assert "cache_control" in server.last["messages"][0]["content"][-1]
    assert server.requests[-1].raw.count(b"cache_control") <= 4
