import asyncio

import pytest

from perdure import Agent, InvalidInput, ModelError, Retry, Text
from perdure.fabric.storage.hints import HintBus
from perdure.kernel import LLMResponse
from perdure.testing import ScriptedModel, call
from tests.engine.test_loop import add
from tests.support.waiting import eventually


class Dictated:
    """Says what the test puts in its queue. An exception breaks the stream, and None ends it."""

    def __init__(self):
        self.words = asyncio.Queue()

    async def generate(self, request, on_text):
        said = ""
        while (word := await self.words.get()) is not None:
            if isinstance(word, Exception):
                raise word
            said += word
            on_text(word)
        return LLMResponse((Text(said),))


def text_of(events):
    steps = {}
    for event in events:
        if event.kind in ("text.delta", "text.reset"):
            step = event.run_id, event.data["step"]
            steps[step] = steps.get(step, "") + event.data["text"] if event.kind == "text.delta" else ""
    return list(steps.values())


async def test_text_is_live_and_a_retry_resets_it(connect):
    model = Dictated()
    async with connect(Agent("a", model=model, retries=Retry(initial=0))) as rt:
        stream = (await rt.start("a", "go")).stream()
        assert (await anext(stream)).kind == "run.started"
        model.words.put_nowait("Wrong ")
        first = await anext(stream)
        assert first.data["text"] == "Wrong "
        for word in [ModelError("cut", retryable=True), "Right ", "answer", None]:
            model.words.put_nowait(word)
        events = [first, *[event async for event in stream]]
    assert text_of(events) == ["Right answer"]
    assert events[-1].kind == "run.completed"


async def test_a_stream_resumes_from_any_cursor_with_exactly_the_right_text(connect):
    agent = Agent("a", model=ScriptedModel([["Let me see. ", call("add", a=1)], "It is two."]), tools=[add])
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        events = [event async for event in run.stream()]
        logged = [event.kind async for event in run.events()]
        for cut, event in enumerate(events, 1):
            joined = events[:cut] + [later async for later in run.stream(event.cursor)]
            assert text_of(joined) == ["Let me see. ", "It is two."]
            assert [each.kind for each in joined if not each.kind.startswith("text.")] == logged
        with pytest.raises(InvalidInput, match="no cursor"):
            run.stream("nonsense")


async def test_a_reader_that_comes_back_in_the_middle_of_a_reply_gets_the_rest(connect):
    model = Dictated()
    async with connect(Agent("a", model=model)) as rt, connect(worker=False) as other:
        run = await rt.start("a", "go")
        stream = run.stream()
        await anext(stream)
        model.words.put_nowait("One ")
        seen = await anext(stream)
        await stream.aclose()
        for word in ["two ", "three", None]:
            model.words.put_nowait(word)
        rest = [event async for event in (await other.get(run.id)).stream(seen.cursor)]
    assert text_of(rest) == ["two three"]


async def test_a_reader_who_joins_in_the_middle_of_a_reply_gets_its_text_before_it_ends(connect):
    begun, seen = asyncio.Event(), asyncio.Event()

    class Talker:
        async def generate(self, request, on_text):
            words = []
            while not seen.is_set():
                words.append(f"{len(words)} ")
                on_text(words[-1])
                begun.set()
                await asyncio.sleep(0.01)
            return LLMResponse((Text("".join(words)),))

    agent, text = Agent("talker", model=Talker()), ""
    async with connect(agent) as rt:
        run = await rt.start(agent, "go")
        await begun.wait()
        async for event in run.stream():
            if event.kind == "text.delta":
                text += event.data["text"]
                seen.set()
        assert text == await run.result()


async def test_the_first_text_comes_at_once_and_the_next_together_while_the_model_is_silent(connect):
    heard = []
    go = asyncio.Event()

    class Bursting:
        async def generate(self, request, on_text):
            await go.wait()
            for letter in "abcde":
                on_text(letter)
            await eventually(lambda: "".join(heard) == "abcde")
            return LLMResponse((Text("abcde"),))

    agent = Agent("a", model=Bursting())
    async with connect(agent) as rt:
        async for event in (await rt.start(agent, "Go.")).stream():
            go.set()
            if event.kind == "text.delta":
                heard.append(event.data["text"])
    assert heard == ["a", "bcde"]


async def test_a_reader_who_joins_while_the_model_is_silent_gets_the_text_so_far(connect, monkeypatch):
    monkeypatch.setattr("perdure.fabric.engine.effects.live_text.RECAP_SECONDS", 0.01)
    model = Dictated()
    async with connect(Agent("a", model=model)) as rt:
        run = await rt.start("a", "go")
        model.words.put_nowait("So far")
        await eventually(model.words.empty)
        readers = [run.stream(), run.stream()]
        for reader in readers:  # the second joins after a recap, and the first must not get that twice
            assert (await anext(reader)).kind == "run.started"
            assert (await anext(reader)).data["text"] == "So far"
        for word in [", so good", None]:
            model.words.put_nowait(word)
        for reader in readers:
            assert text_of([each async for each in reader]) == [", so good"]


async def test_a_recap_does_not_overlap_the_text_that_follows_it(connect, monkeypatch):
    """On their way to other processes the two may be joined, and the overlap would be shown twice."""
    monkeypatch.setattr("perdure.fabric.engine.effects.live_text.RECAP_SECONDS", 0.01)
    monkeypatch.setattr("perdure.fabric.engine.effects.live_text.TICK", 1000)
    monkeypatch.setattr(HintBus, "at_next_tick", lambda hints, callback: None)
    deltas = []
    emit = HintBus.emit

    def noted(hints, hint):
        if hint.delta:
            deltas.append((hint.delta.offset, hint.delta.text))
        emit(hints, hint)

    monkeypatch.setattr(HintBus, "emit", noted)
    model = Dictated()
    for word in ["One", " two"]:
        model.words.put_nowait(word)
    async with connect(Agent("a", model=model)) as rt:
        run = await rt.start("a", "go")
        await eventually(lambda: len(deltas) > 1)
        model.words.put_nowait(None)
        await run.result()
    assert deltas[-2:] == [(0, "One"), (3, " two")]
