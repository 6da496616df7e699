"""Whatever a thread holds, its next request is valid, and starts with the bytes of the last."""

import base64
import json

import pytest

from perdure.kernel.core.content import (
    ChatMessage,
    File,
    Image,
    Origin,
    ProviderPart,
    Reasoning,
    Text,
    ToolUse,
)
from perdure.kernel.core.errors import ModelError
from tests.providers.pictures import picture
from tests.providers.wires import CHAT, MESSAGES, Call, ask, model_for, recorded, result, user
from tests.support.model_server import Status, model_server

PNG, PDF = Image(picture(), "image/png"), File(b"%PDF-1.7 pages", "application/pdf", "a.pdf")
PARIS = ToolUse("get_weather", {"city": "Paris"}, "c1")
FOREIGN = Origin("elsewhere", {"id": "FOREIGN", "phase": "FOREIGN", "bound": {"signature": "FOREIGN"}})


def assistant(*blocks, **fields) -> ChatMessage:
    return ChatMessage("assistant", blocks, **fields)


HISTORIES = {
    "two user messages": [user("One"), user("Two")],
    "an empty user message": [user("")],
    "a user message after results": [user("Hi"), assistant(PARIS), result("c1", "Sunny"), user("And Rome?")],
    "an empty reply": [user("Hi"), assistant(), user("Well?"), assistant(Text(" \n")), user("Hello?")],
    "two replies": [user("Hi"), assistant(Text("One")), assistant(PARIS), result("c1", "Sunny")],
    "an interrupted reply": [user("Hi"), assistant(Text("Once upon "), interrupted=True), user("Stop")],
    "an interrupted reply at the end": [user("Hi"), assistant(Text("Once upon "), interrupted=True)],
    "an empty result": [user("Hi"), assistant(PARIS), result("c1")],
    "an empty error": [user("Hi"), assistant(PARIS), result("c1", "", is_error=True)],
    "a cut-off call": [
        user("Hi"),
        assistant(ToolUse("get_weather", None, "c1", raw='{"city": "Par')),
        result("c1", "It was cut off.", is_error=True),
    ],
    "calls with made-up names": [
        user("Hi"),
        assistant(ToolUse("multi tool.use" * 9, {}, "c1"), ToolUse("", {}, "c2")),
        result("c1", "Unknown", is_error=True),
        result("c2", "Unknown", is_error=True),
    ],
    "one id used twice": [user("Hi"), *[assistant(PARIS), result("c1", "Sunny")] * 3],
    "another provider's parts": [
        user("Hi"),
        assistant(
            Reasoning("FOREIGN", FOREIGN),
            Reasoning("FOREIGN"),
            ProviderPart(FOREIGN),
            Text("Looking", FOREIGN),
            ToolUse("get_weather", {}, "c1", origin=FOREIGN),
        ),
        result("c1", "Sunny"),
    ],
    "text that is not Unicode": [
        user("a\ud800b\0"),
        assistant(Text("\udfff\0"), ToolUse("get_weather", {"\ud800": ["\0", float("nan"), b"x"]}, "c1")),
        result("c1", "\ud83d\0", note="\ud800"),
    ],
    "attachments between results": [
        user(PNG),
        assistant(PARIS, ToolUse("get_weather", {}, "c2")),
        result("c1", PNG),
        result("c2", "See", PDF),
        user("Thanks"),
    ],
}


@pytest.mark.parametrize("name", HISTORIES)
async def test_an_awkward_history_makes_a_valid_request(wire, server, model, name):
    server.answer(wire.reply("Fine"))
    await ask(model, *HISTORIES[name], system="Be \ud800 brief.\0")
    wire.check(server.last)
    sent = json.dumps(server.last, ensure_ascii=False, allow_nan=False).encode()
    assert b"FOREIGN" not in sent and b"\\u0000" not in sent


async def test_calls_of_a_tool_that_is_no_longer_offered_stay_in_the_history(wire, server, model):
    server.answer(wire.reply("Fine"))
    await ask(model, user("Hi"), assistant(PARIS), result("c1", "Sunny"), tools=(), system="")
    assert wire.check(server.last) == ["c1"]
    assert not server.last.keys() & {"tools", "system", "instructions"}


async def test_a_model_sees_that_a_call_failed_and_the_runtimes_note(wire, server, model):
    server.answer(wire.reply("Fine"))
    await ask(
        model, user("Hi"), assistant(PARIS), result("c1", "No city", is_error=True, note="edited by Ann")
    )
    sent = json.dumps(server.last)
    assert ('"is_error": true' if wire is MESSAGES else "Error: No city") in sent
    assert "[edited by Ann]" in sent


async def test_images_and_pdfs_reach_the_model_from_users_and_from_tools(wire, server, model):
    server.answer(wire.reply("Fine"))
    await ask(model, user("Look", PNG, PDF), assistant(PARIS), result("c1", PNG, PDF))
    assert [server.requests[0].raw.count(base64.b64encode(block.data)) for block in (PNG, PDF)] == [2, 2]


async def test_a_text_file_is_shown_as_text_and_an_unreadable_one_is_named(wire, server, model):
    server.answer(wire.reply("Fine"))
    files = (
        File(b"a,b", "text/csv", "t.csv"),
        File(b"PK\0\xff", "application/zip", "z.zip"),
        Image(b"\0", "image/bmp"),
    )
    await ask(model, user(*files))
    sent = json.dumps(server.last)
    assert "[File t.csv (text/csv)]\\na,b" in sent
    assert "z.zip (application/zip) of 4 bytes is left out" in sent and "base64" not in sent


async def test_a_server_that_reuses_or_garbles_call_ids_still_gets_every_result(wire, server, model):
    thread = [user("Hi")]
    for turn, labels in enumerate([["same", "same"], ["same", "", "not valid!", "t3_0"], ["x" * 200], [""]]):
        calls = [Call(raw=f'{{"city": "{n}"}}', id=label) for n, label in enumerate(labels)]
        server.answer(wire.reply("", *calls))
        thread += recorded(await ask(model, *thread), f"t{turn}")
    server.answer(wire.reply("Done"))
    await ask(model, *thread)
    ids = wire.check(server.last)
    assert ids[:-1] == ["same", "t0_1", "t1_0", "t1_1", "t1_2", "t3_0", "t2_0"]


async def test_each_request_of_a_thread_starts_with_the_bytes_of_the_one_before(wire, server):
    thread = [user("Hi", PNG)]
    for turn in range(4):
        server.answer(wire.reply("Looking", Call(), signature=f"sig{turn}"))
        thread += recorded(await ask(model_for(wire, server), *thread), f"t{turn}")
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        assert after.raw.startswith(before.raw.removesuffix(b"]}"))


async def test_thinking_goes_back_to_the_provider_that_made_it_and_to_no_other(wire, server, model):
    server.answer(wire.reply("", Call(), signature="SIGNED"))
    thread = [user("Hi"), *recorded(await ask(model))]
    server.answer(wire.reply("Done"))
    await ask(model, *thread)
    assert wire.check(server.last) == ["label_1"]
    assert b"SIGNED" in server.requests[-1].raw and b"Let me see." in server.requests[-1].raw

    other = CHAT if wire is MESSAGES else MESSAGES
    server.answer(other.reply("Done"))
    await ask(model_for(other, server), *thread)
    other.check(server.last)
    assert not [word for word in (b"SIGNED", b"Let me see.", b"label_1") if word in server.requests[-1].raw]


async def test_two_servers_of_one_format_do_not_see_each_others_thinking(wire, server, model):
    server.answer(wire.reply("", Call(), signature="SIGNED"))
    thread = [user("Hi"), *recorded(await ask(model))]
    with model_server() as second:
        second.answer(wire.reply("Done"))
        await ask(model_for(wire, second), *thread)
    assert b"SIGNED" not in second.requests[0].raw


@pytest.mark.parametrize("change", ["system", "tools", "earlier message"])
async def test_thinking_is_dropped_once_its_prefix_changes_and_later_thinking_is_kept(
    wire, server, model, change
):
    server.answer(wire.reply("Looking", Call(), signature="OLD"))
    thread = [user("Hi"), *recorded(await ask(model))]
    fields = {"system": {"system": "It is Friday."}, "tools": {"tools": ()}}.get(change, {})
    if change == "earlier message":
        thread[0] = user("A summary")
    server.answer(wire.reply("", Call(id="b"), signature="NEW"), wire.reply("Done"))
    thread += recorded(await ask(model, *thread, **fields), "u")
    await ask(model, *thread, **fields)
    assert wire.check(server.last) == ["label_1", "b"]
    assert [b"OLD" in request.raw for request in server.requests] == [False] * 3
    assert b"NEW" in server.requests[-1].raw
    assert b"fc_label_1" not in server.requests[-1].raw


async def test_a_trimmed_result_drops_only_the_thinking_after_it(wire, server, model):
    server.answer(wire.reply("", Call(), signature="FIRST"), wire.reply("", Call(id="b"), signature="SECOND"))
    thread = [user("Hi"), *recorded(await ask(model))]
    thread += recorded(await ask(model, *thread), "u")
    thread[2] = result(thread[1].calls[0].id, "(trimmed)")
    server.answer(wire.reply("Done"))
    await ask(model, *thread)
    assert b"FIRST" in server.requests[-1].raw and b"SECOND" not in server.requests[-1].raw


async def test_thinking_that_led_to_nothing_is_not_sent_back(wire, server, model):
    server.answer(wire.reply(signature="STRAY", cut=True), wire.reply("Done"))
    await ask(model, user("Hi"), *recorded(await ask(model)), user("Go on"))
    wire.check(server.last)
    assert b"Let me see." not in server.requests[-1].raw


async def test_refused_thinking_is_dropped_once_and_stays_dropped(wire, server):
    refusal = {
        "anthropic": "messages.1.content.0: the block is bound to a different conversation",
        "openai": "The encrypted content gAAA could not be verified.",
        "openai-compatible": "Corrupted thought signature.",
    }[wire.provider]
    server.answer(
        wire.reply("", Call(), signature="OLD"),
        Status(400, {"error": {"type": "invalid_request_error", "message": refusal}}),
        wire.reply("", Call(id="b")),
        wire.reply("", Call(id="c"), signature="NEW"),
        wire.reply("Done"),
    )
    thread = [user("Hi")]
    for turn in range(4):
        thread += recorded(await ask(model_for(wire, server), *thread), f"t{turn}")
    assert [b"OLD" in request.raw for request in server.requests] == [False, True, False, False, False]
    assert b"NEW" in server.requests[-1].raw


async def test_a_refusal_that_dropping_thinking_does_not_cure_is_final(server):
    model = model_for(MESSAGES, server)
    refusal = Status(400, {"error": {"message": "bound to a different conversation"}})
    server.answer(MESSAGES.reply("", Call(), signature="OLD"), refusal, refusal)
    thread = [user("Hi"), *recorded(await ask(model))]
    with pytest.raises(ModelError, match="different conversation") as caught:
        await ask(model, *thread)
    assert not caught.value.retryable and len(server.requests) == 3
