"""Replies as servers really send them, through a whole run."""

import pytest

import perdure
from perdure import Agent, Image, RunFailed
from tests.providers.pictures import picture
from tests.providers.wires import CHAT, Call, ask, model_for


async def output(agent):
    async with perdure.connect("memory://", agents=[agent]) as rt:
        return await rt.run(agent, "Go")


def in_pieces(text, size):
    return CHAT.stream([{"content": text[at : at + size]} for at in range(0, len(text), size)], "stop")


@pytest.fixture
async def chat(server):
    model = model_for(CHAT, server)
    yield model
    await model.aclose()


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        ("\n<think>a < b</think>\n\nYes, <b>so</b>.", "Yes, <b>so</b>."),
        ("<think></think>Yes.", "Yes."),
        ("<think>a</think>\n<think>b</think>\n<think></think> Yes.", "Yes."),
        ("<table> it is", None),
        ("Wrap it in <think> and </think>.", None),
        ("It ends with `</think>`.", None),
        ('{"tag": "a</think>b"}', None),
    ],
)
async def test_inline_thinking_is_neither_streamed_nor_answered(server, chat, sent, answer, size):
    server.answer(in_pieces(sent, size))
    streamed = []
    response = await ask(chat, on_text=streamed.append)
    assert "".join(streamed) == response.blocks[-1].text == (answer or sent)


async def test_thinking_without_an_opening_tag_is_cut_and_from_then_on_held_back(server, chat):
    server.answer(in_pieces("Six, or [7]?\n</think>\n\n[7]", 4))
    assert await output(Agent("a", model=chat, output=list[int])) == [7]
    server.answer(in_pieces("Hm.</think>Eight", 2))
    streamed = []
    await ask(chat, on_text=streamed.append)
    assert "".join(streamed) == "Eight"


async def test_an_empty_reply_is_asked_for_again_and_then_fails_the_run(server, wire, model):
    server.answer(wire.reply(" \n"), wire.reply("", signature="s"), wire.reply("Here."))
    assert await output(Agent("a", model=model)) == "Here."
    server.answer(*[wire.reply("")] * 3)
    with pytest.raises(RunFailed, match="empty_reply"):
        await output(Agent("a", model=model))


async def test_a_call_that_comes_twice_under_one_id_is_one_call(server, wire, model):
    paris, rome = (Call(raw=f'{{"city": "{city}"}}', id="c1") for city in ("Paris", "Rome"))
    doubled = Call(raw='{"city": "Oslo"}{"city":"Oslo"}', id="c2")
    server.answer(wire.reply("", paris, rome, paris, doubled))
    calls = [block for block in (await ask(model)).blocks if hasattr(block, "arguments")]
    assert [call.arguments["city"] for call in calls] == ["Paris", "Rome", "Oslo"]


async def test_the_texts_of_a_result_stay_apart(server, wire, model):
    async def report() -> list:
        return ["total 98", Image(picture(kind="GIF"), "image/gif"), "76 left", "54 lost"]

    server.answer(wire.reply("", Call("report", "{}")), wire.reply("Done."))
    await output(Agent("a", model=model, tools=[report]))
    sent = str(server.requests[-1].body)
    assert "76 left" in sent
    assert "9876" not in sent
    assert "left54" not in sent


async def test_an_answer_that_was_held_back_for_a_tag_that_never_came_is_still_streamed(server):
    model = model_for(CHAT, server, "qwen3-thinking")
    server.answer(in_pieces("No thinking today.", 4))
    agent = Agent("a", model=model)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "Go")
        deltas = [event.data["text"] async for event in run.stream() if event.kind == "text.delta"]
    await model.aclose()
    assert "".join(deltas) == "No thinking today."
