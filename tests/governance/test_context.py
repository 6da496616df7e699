"""Fitting a thread into a window: cutting, summaries, and the prefix between them."""

import asyncio
import os
import random
import re
from itertools import pairwise

import pytest

import perdure
from perdure import (
    Agent,
    Augment,
    Budget,
    ContextBlock,
    ContextLimits,
    LLMResponse,
    Middleware,
    ModelError,
    Retry,
    RunFailed,
    Text,
    block_tools,
    tool,
)
from perdure.fabric.engine.prompt import MAX_REFUSALS
from perdure.fabric.log import history
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel.llm.client import StopReason
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.governance import logic
from tests.providers.wires import WIRES, Call, model_for
from tests.support.model_server import Status, model_server
from tests.support.waiting import kinds, logged

SUMMARIZED = "context.summarized"
each_wire = pytest.mark.parametrize("wire", WIRES, ids=lambda wire: wire.provider)


class Requests(Middleware):
    """Keeps the requests that were answered. `summarize` stands in for the model's summaries."""

    def __init__(self, summarize=None):
        self.all, self._summarize = [], summarize

    async def model(self, meta, request, call):
        response = await (self._summarize if request.summarizing and self._summarize else call)(request)
        self.all.append(request)
        return response

    @property
    def summaries(self):
        return [each for each in self.all if each.summarizing]


@tool(effect="read")
async def fetch(size: int) -> str:
    return "".join(f"{number:04} " for number in range(size // 5))


@tool(approval=True)
async def pay() -> str:
    return "paid"


def obedient(messages):
    """It makes the call that the last message names."""
    match messages[-1].text.split() if messages[-1].role == "user" else ():
        case ["fetch", size]:
            return call("fetch", size=int(size))
        case ["pay" | "transfer_to_second" as name]:
            return call(name)
    return "Fine. " * 10


def undeclared(window):
    """A model that refuses long requests, and does not say beforehand what it can take."""

    class Model:
        generate = FunctionModel(obedient, context_window=window).generate

    return Model()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with model_server() as server:
        yield server


def random_replies(seed):
    chance = random.Random(seed)

    def reply(messages):
        words = chance.choice(["word ", "言葉", "🙂"]) * chance.choice([1, 5, 60])
        calls = [call("fetch", size=chance.choice([0, 20, 300, 5000])) for _ in range(chance.randint(1, 4))]
        return chance.choice([words, words, calls, [words, *calls], [call("missing"), *calls]])

    return reply


@pytest.mark.slow
async def test_random_histories_cut_at_every_budget_make_valid_requests_in_every_format(server):
    """It takes every fifth window, and under PERDURE_TEST_ALL=1 every one."""
    windows = range(400, 700, 1 if os.environ.get("PERDURE_TEST_ALL") == "1" else 5)
    distinct, summaries, cuts = {}, 0, 0
    for window in windows:
        seen = Requests()
        # It would refuse what is over the window, and each refusal would show as a `cut_for`.
        model = FunctionModel(random_replies(window), context_window=window)
        bot = Agent("bot", model=model, tools=[fetch], middleware=[seen], budget=Budget(steps=200))
        async with perdure.connect("memory://", agents=[bot]) as rt:
            for turn in range(2):
                run = await rt.start(bot, "Go on. " * (1 + (window // windows.step + turn) % 20), thread="t")
                await run.result()
                sizes = [each.data["context"] for each in await logged(run, "model.completed")]
                assert all(each["tokens"] <= window * 0.81 and "cut_for" not in each for each in sizes)
                cuts += sum("cut" in each for each in sizes)
        summaries += len(seen.summaries)
        for request in seen.all:
            # The formats' rules are about roles, calls and empty texts, so one of each shape is sent.
            shape = [(each.role, len(each.calls), bool(each.text)) for each in request.messages]
            distinct.setdefault(tuple(shape), request)
    assert min(summaries, cuts) > len(windows) * 2 / 3 and len(distinct) > len(windows) / 3
    for wire in WIRES:
        model = model_for(wire, server)
        for request in distinct.values():
            server.answer(wire.reply("Fine"))
            await model.generate(request, lambda text: None)
            calls = sum(len(each.calls) for each in request.messages)
            assert len(wire.check(server.last)) == calls
            assert sum(each.role == "tool" for each in request.messages) == calls
        await model.aclose()


@pytest.mark.slow
async def test_a_thread_of_2000_turns_stays_in_its_window_and_opens_from_its_last_summary(monkeypatch):
    bot = Agent("bot", model=ScriptedModel([f"Reply {n}" for n in range(2001)], context_window=400))
    async with open_backend("memory://") as backend:
        async with perdure.connect(backend, agents=[bot]) as rt:
            for turn in range(2000):
                assert await rt.run(bot, f"Message {turn}", thread="t") == f"Reply {turn}"
        read, turns = backend.history.read, []

        async def counted(*arguments):
            page = await read(*arguments)
            turns.extend(each.turn for each in page)
            return page

        monkeypatch.setattr(backend.history, "read", counted)
        async with perdure.connect(backend, agents=[bot]) as rt:
            assert await rt.run(bot, "One more", thread="t") == "Reply 2000"
            assert 0 < len(turns) <= history.PAGE and min(turns) > 1900
            assert len(await rt.history(bot, "t")) == 4002


def assert_prefixes_hold(requests):
    pairs = [(a, b) for a, b in pairwise(requests) if not (a.summarizing or b.summarizing)]
    assert pairs
    for before, after in pairs:
        assert (after.system, after.tools) == (before.system, before.tools)
        assert after.messages[: len(before.messages)] == before.messages


class Changing(Augment):
    """It never says the same twice."""

    reads = 0

    async def memory(self, meta):
        self.reads += 1
        return f"Memory {self.reads}"

    async def context(self, meta, input):
        self.reads += 1
        return [ContextBlock("notes", f"Note {self.reads}")]


@each_wire
@pytest.mark.slow
async def test_the_bytes_of_a_prefix_survive_turns_replays_steering_and_a_handoff(wire, server, tmp_path):
    model = model_for(wire, server)
    second = Agent("second", model=model, tools=[pay], augments=[Changing()])
    first = Agent("first", model=model, tools=[pay], handoffs=[second], augments=[Changing()])
    paying, done = wire.reply("", Call("pay", "{}"), signature="S"), wire.reply("Done")
    handing = wire.reply("", Call("transfer_to_second", "{}"))
    turns = [[done], [paying, done], [handing, paying, done], [paying, done], [done]]
    for replies in turns:
        server.answer(*replies)
        async with perdure.connect(f"sqlite:///{tmp_path}/a.db", agents=[first]) as rt:
            state = await (run := await rt.start(first, "Go", thread="t")).wait()
        async with perdure.connect(f"sqlite:///{tmp_path}/a.db", agents=[first]) as rt:
            for request in state.requests:
                if handing in replies:
                    await rt.approve(request.id)
                else:
                    await rt.start(first, "And quickly", thread="t", busy="steer")
            assert await (await rt.get(run.id)).result() == "Done"
    await model.aclose()
    broken = [
        number
        for number, (before, after) in enumerate(pairwise(server.requests), 1)
        if not after.raw.startswith(before.raw.rstrip(b']}"'))
    ]
    assert broken == [4], "only the handoff, which brings another system prompt, may change the prefix"
    assert b"Memory" in server.requests[4].raw and server.requests[-1].raw.count(b"And quickly") == 2
    wire.check(server.last)


@logic
async def test_the_prefix_changes_only_at_summaries_and_old_results_are_not_cut_again(connect):
    seen, model = Requests(), FunctionModel(obedient, context_window=2500)
    bot = Agent("bot", model=model, tools=[fetch, pay], middleware=[seen], augments=[Changing()])
    async with connect(bot, settings={"keep_parked": 0}) as rt:
        for text in ["fetch 9000", "pay", "Hello"] * 4:
            run = await rt.start(bot, text, thread="t")
            for request in (await run.wait()).requests:
                await rt.approve(request.id)
            await run.result()
    assert 1 < len(seen.summaries) < 6
    # The tool that reads on comes with the first cut result.
    requests = [perdure.LLMRequest(r.system, r.messages, summarizing=r.summarizing) for r in seen.all]
    assert_prefixes_hold(requests)
    assert len({each.system for each in seen.all if not each.summarizing}) == len(seen.summaries) + 1


@logic
async def test_a_result_that_was_cut_after_a_refusal_stays_cut_in_later_turns(connect):
    seen = Requests()
    bot = Agent("bot", model=undeclared(2000), tools=[fetch, pay], middleware=[seen])
    async with connect(bot, settings={"keep_parked": 0}) as rt:
        for text in ["fetch 9000", "pay", "Hello"]:
            run = await rt.start(bot, text, thread="t")
            for request in (await run.wait()).requests:
                await rt.approve(request.id)
            await run.result()
    assert not seen.summaries and "[Cut at" in seen.all[1].messages[-1].text
    assert_prefixes_hold(seen.all[1:])


async def test_a_long_result_is_stored_whole_and_can_be_read_to_its_end(connect):
    def reader(messages):
        if more := re.search(r'read_result\(id="(.+)", offset=(\d+)\)', messages[-1].text):
            return call("read_result", id=more[1], offset=int(more[2]))
        pages = [each.text.partition("\n[Cut")[0] for each in messages if each.role == "tool"]
        return "".join(pages) or call("fetch", size=3000)

    seen, limits = Requests(), ContextLimits(result=300)
    bot = Agent("bot", model=FunctionModel(reader), tools=[fetch], middleware=[seen], context=limits)
    async with connect(bot) as rt:
        whole = await rt.run(bot, "Read", thread="t")
        assert whole == await fetch.fn(3000) == (await rt.history(bot, "t"))[2].text
    assert [[each.name for each in r.tools] for r in seen.all[:2]] == [["fetch"], ["fetch", "read_result"]]


async def test_a_blocked_reader_is_not_offered():
    seen = Requests()
    model = FunctionModel(obedient, context_window=1000)
    bot = Agent("bot", model=model, tools=[fetch], middleware=[seen], policy=block_tools("read_result"))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        await rt.run(bot, "fetch 9000")
    assert "[Cut at" in seen.all[-1].messages[-1].text and len(seen.all[-1].tools) == 1


@each_wire
async def test_a_providers_too_long_leads_to_a_summary_and_a_shorter_request(wire, server):
    too_long = Status(400, {"error": {"message": "prompt is too long: 210000 tokens > 200000 maximum"}})
    server.answer(wire.reply("Old " * 300), too_long, wire.reply("They spoke."), wire.reply("New"))
    bot = Agent("bot", model=(model := model_for(wire, server)))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        await rt.run(bot, "First", thread="t")
        run = await rt.start(bot, "Second", thread="t")
        assert await run.result() == "New"
        assert (await run.state()).usage.output_tokens == 20
        assert len(await logged(run, SUMMARIZED)) == 1
    await model.aclose()
    wire.check(server.last)
    sent = server.requests[-1].raw
    assert b"They spoke." in sent and b"Second" in sent and b"Old " not in sent


async def test_a_long_input_is_sent_once_a_summary_has_made_room_for_it():
    bot = Agent("bot", model=undeclared(1000))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        await rt.run(bot, "a" * 900, thread="t")
        assert "Fine" in await rt.run(bot, "b" * 2500, thread="t")


@pytest.mark.parametrize("declared", [True, False])
async def test_an_input_that_cannot_fit_fails_clearly_and_the_thread_goes_on(declared):
    seen = Requests()
    model = FunctionModel(obedient, context_window=1000) if declared else undeclared(1000)
    bot = Agent("bot", model=model, middleware=[seen])
    async with perdure.connect("memory://", agents=[bot]) as rt:
        await rt.run(bot, "My name is in this message. " * 10 + "It is Zed.", thread="t")
        with pytest.raises(RunFailed, match="No summary can help") as caught:
            await rt.run(bot, "x" * 30_000, thread="t")
        assert caught.value.code == "context_overflow"
        assert not (declared and seen.summaries)
        assert "Fine" in await rt.run(bot, "Hello", thread="t")
    assert "It is Zed." in seen.summaries[0].messages[0].text


async def test_a_provider_that_refuses_every_request_is_not_asked_for_ever():
    asked = []

    class Refusing:
        async def generate(self, request, on_text):
            asked.append(request)
            if len(asked) == 1 or len(asked) > 50:
                return LLMResponse((Text("Hello " * 100),))
            raise ModelError("max_tokens is over the context limit.", "context_overflow")

    async with perdure.connect("memory://", agents=[bot := Agent("bot", model=Refusing())]) as rt:
        await rt.run(bot, "One", thread="t")
        with pytest.raises(RunFailed, match="max_tokens is over"):
            await rt.run(bot, "Two", thread="t")
    assert len(asked) == 1 + MAX_REFUSALS


@pytest.mark.parametrize(
    "reply", [LLMResponse(()), LLMResponse((Text("I will not."),), StopReason.REFUSAL)], ids=["empty", "no"]
)
async def test_a_summary_that_is_none_never_replaces_the_thread(reply):
    seen = Requests(lambda request: asyncio.sleep(0, reply))
    model = FunctionModel(obedient, context_window=500)
    bot = Agent("bot", model=model, middleware=[seen], retries=Retry(2, initial=0))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        await rt.run(bot, "a" * 700, thread="t")
        run = await rt.start(bot, "b" * 700, thread="t")
        with pytest.raises(RunFailed, match="no summary"):
            await run.result()
        assert SUMMARIZED not in await kinds(run) and len(seen.summaries) == 2


async def test_a_model_that_rereads_and_writes_endless_summaries_is_stopped_by_its_budget():
    seen = Requests(lambda request: asyncio.sleep(0, LLMResponse((Text("More. " * 9000),))))
    model = FunctionModel(lambda messages: call("fetch", size=50_000), context_window=1000)
    bot = Agent("bot", model=model, tools=[fetch], middleware=[seen], budget=Budget(steps=10))
    async with perdure.connect("memory://", agents=[bot]) as rt:
        run = await rt.start(bot, "Read it all")
        with pytest.raises(RunFailed, match="10 model calls"):
            await run.result()
        covered = [each.data["through"] for each in await logged(run, SUMMARIZED)]
    assert 1 < len(covered) == len(set(covered)) < 10


@pytest.mark.parametrize("point, summaries", [("during", 2), ("after", 1)])
@logic
async def test_a_worker_lost_around_a_summary_leaves_one_summary(connect, point, summaries):
    reached, asked = asyncio.Event(), []

    class Hang(Middleware):
        async def model(self, meta, request, call):
            asked.append(request)
            if any(each.summarizing for each in asked) and not reached.is_set():  # noqa: SIM102
                if request.summarizing == (point == "during"):
                    reached.set()
                    await asyncio.Event().wait()
            return await call(request)

    bot = Agent("bot", model=ScriptedModel(["One", "Two"], context_window=500), middleware=[Hang()])
    async with connect(bot, settings={"drain": 0}, lease=1) as rt:
        await rt.run(bot, "a" * 700, thread="t")
        run = await rt.start(bot, "b" * 700, thread="t")
        await reached.wait()
        while point == "after" and not await logged(run, SUMMARIZED):
            await asyncio.sleep(0.01)
    async with connect(bot) as rt:
        run = await rt.get(run.id)
        assert await run.result() == "Two"
        assert len(await logged(run, SUMMARIZED)) == 1
        assert [each.text[:3] for each in await rt.history(bot, "t")] == ["aaa", "One", "bbb", "Two"]
    assert sum(each.summarizing for each in asked) == summaries


async def test_tools_that_do_not_fit_are_dropped_and_named():
    def wordy() -> None: ...

    wordy.__doc__ = "Words. " * 500
    bot = Agent("bot", model=ScriptedModel(["Hi"], context_window=1000), tools=[wordy, fetch])
    async with perdure.connect("memory://", agents=[bot]) as rt:
        await (run := await rt.start(bot, "Hello")).result()
        context = (await logged(run, "model.completed"))[0].data["context"]
    assert (context["tools"], context["dropped"]) == (["fetch"], ["wordy"])


async def test_a_fork_of_a_summarized_thread_has_every_message_and_fits(connect):
    bot = Agent("bot", model=ScriptedModel([f"Reply {n}" for n in range(9)], context_window=500))
    async with connect(bot) as rt:
        for _ in range(8):
            await rt.run(bot, "a" * 400, thread="t")
        await rt.fork(bot, "t", at=(await rt.history(bot, "t"))[-1].id, to="u")
        assert len(await rt.history(bot, "u")) == 16
        assert await rt.run(bot, "Go on", thread="u") == "Reply 8"
