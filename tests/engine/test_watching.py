"""What a stream's reader sees beside text: progress, agents' names, and typed output as it grows."""

import asyncio
import json
import threading
import time

import pytest
from pydantic import BaseModel

import perdure
from perdure import Agent, Middleware, ModelError, Retry, ToolContext, tool, workflow
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.engine.test_stream import Dictated


@pytest.fixture
def reader(kind):
    """Of a worker and a client, the one that is to read. On SQLite no hint leaves its runtime."""
    return lambda worker, client: worker if kind == "sqlite" else client


def calling(work, **options):
    return Agent("desk", model=ScriptedModel([call(work.spec.name), "Done."]), tools=[work], **options)


async def until(stream, kind):
    async for event in stream:
        if event.kind == kind:
            return event
    raise AssertionError(f"No {kind} came.")


async def watched(agent, **options):
    async with perdure.connect("memory://", agents=[agent], **options) as rt:
        return [event async for event in (await rt.start(agent, "go")).stream()]


def reports(events):
    return [(each.data["text"], each.data["fraction"]) for each in events if each.kind == "tool.progress"]


async def test_progress_of_a_childs_tool_reaches_another_runtime_and_a_reader_who_comes_back(connect, reader):
    go = threading.Event()

    @tool
    def scan(ctx: ToolContext) -> str:
        ctx.progress("Page 1", 0.5)
        go.wait(30)
        ctx.progress("Page 2", 1)
        return "scanned"

    desk = calling(scan)

    @workflow
    async def outer(ctx):
        return await ctx.call(desk, "go")

    async with connect(outer, desk) as rt, connect(worker=False) as client:
        run = await reader(rt, client).start("outer")
        stream = run.stream()
        first = await until(stream, "tool.progress")
        assert (first.agent, first.data["tool"], reports([first])) == ("desk", "scan", [("Page 1", 0.5)])
        again = await until(run.stream(first.cursor), "tool.progress")
        assert (again.agent, again.data) == ("desk", first.data)
        go.set()
        last, result, *rest = [event async for event in stream]
        assert reports([last]) == [("Page 2", 1.0)] and result.kind == "tool.completed" and not reports(rest)
        assert (await anext(run.stream(last.cursor))).kind == "tool.completed"


@pytest.mark.slow
async def test_a_million_reports_give_a_few_events_and_the_last_is_one_of_them():
    @tool
    def count(ctx: ToolContext) -> None:
        for number in range(1, 1_000_001):
            ctx.progress(str(number))

    began = time.monotonic()
    seen = reports(await watched(calling(count)))
    assert seen[-1] == ("1000000", None)
    assert len(seen) <= 2 + 10 * (time.monotonic() - began)


async def test_a_report_that_comes_after_the_result_is_not_shown():
    model, go, kept = Dictated(), asyncio.Event(), []

    @tool
    async def scan(ctx: ToolContext) -> None:
        kept.append(ctx)
        ctx.progress("Early")
        await go.wait()

    talker = Agent("talker", model=model)

    @workflow
    async def outer(ctx):
        await ctx.call(scan)
        await ctx.call(talker, "go")

    async with perdure.connect("memory://", agents=[outer, talker]) as rt:
        run = await rt.start(outer)
        stream = run.stream()
        with rt._store.hints.watch("default", run.id, perdure.kernel.HintKind.TEXT) as overheard:
            await until(stream, "tool.progress")
        go.set()
        resumed = run.stream((await until(stream, "tool.completed")).cursor)
        for each in (stream, resumed):
            await until(each, "run.started")
        kept[0].progress("Late")
        rt._store.hints.emit(overheard.deltas[0])  # as if the network had held it up
        model.words.put_nowait("Hello")
        for each in (stream, resumed):
            assert (await anext(each)).kind == "text.delta"
        model.words.put_nowait(None)


async def test_progress_is_bounded_has_no_secret_and_is_kept_from_the_model(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")
    prompts = []

    @tool(effect="read", retries=1)
    async def scan(ctx: ToolContext) -> None:
        if ctx.attempt == 1:
            ctx.progress("Trying", float("nan"))
            raise OSError("busy")
        ctx.progress("." * 390 + "sk-0123456789abcdef" + "." * 10**6, 7)

    def reply(messages):
        prompts.append(repr(messages))
        return "Done." if messages[-1].role == "tool" else call("scan")

    events = await watched(Agent("desk", model=FunctionModel(reply), tools=[scan], retries=Retry(initial=0)))
    assert reports(events) == [("Trying", None), ("." * 390 + "***.......", 1.0)]
    assert "sk-0" not in repr(events) and "....." not in prompts[-1]


async def test_progress_that_is_no_text_says_so():
    @tool(effect="read")
    async def scan(ctx: ToolContext) -> None:
        ctx.progress(0.5)

    [failed] = [each for each in await watched(calling(scan)) if each.kind == "tool.failed"]
    assert "ctx.progress takes a string" in failed.data["message"]


@pytest.mark.parametrize("watches", [False, True])
async def test_middleware_withholds_progress_unless_it_only_watches(watches):
    class Layer(Middleware):
        live_text = True
        live_progress = watches

        async def tool(self, ctx, name, arguments, call):
            return await call(arguments)

    @tool
    async def scan(ctx: ToolContext) -> None:
        ctx.progress("Card 4242")

    assert ("4242" in repr(await watched(calling(scan), middleware=[Layer()]))) == watches


async def test_events_name_the_speaker_and_each_child_after_any_cursor(connect):
    helper = Agent("helper", model=ScriptedModel(["Helped."]))
    billing = Agent(
        "billing",
        model=FunctionModel(lambda m: "Paid." if "Helped" in repr(m[-1]) else call("helper", input="x")),
        tools=[helper],
    )
    triage = Agent(
        "triage", model=ScriptedModel([["Wait.", call("transfer_to_billing")]]), handoffs=[billing]
    )

    def named(events):
        return [(each.kind, each.agent) for each in events]

    async with connect(triage) as rt:
        run = await rt.start(triage, "go")
        await run.result()
        events = [event async for event in run.stream()]
        said = [(each.agent, each.data["text"]) for each in events if each.kind == "text.delta"]
        assert said == [("triage", "Wait."), ("helper", "Helped."), ("billing", "Paid.")]
        assert {("tool.started", "triage"), ("child.started", "billing")} < set(named(events))
        assert named(events)[-1] == ("run.completed", "billing")
        for cut, event in enumerate(events, 1):
            assert named([later async for later in run.stream(event.cursor)]) == named(events[cut:])


async def test_live_text_of_a_threads_later_run_names_the_agent_that_has_the_conversation():
    model = Dictated()
    billing = Agent("billing", model=model)
    triage = Agent("triage", model=ScriptedModel([call("transfer_to_billing")]), handoffs=[billing])
    async with perdure.connect("memory://", agents=[triage]) as rt:
        for _ in range(2):
            run = await rt.start(triage, "go", thread="t")
            stream = run.stream()
            await anext(stream)
            model.words.put_nowait("Hello")
            assert (await until(stream, "text.delta")).agent == "billing"
            model.words.put_nowait(None)
            await run.result()


class Trip(BaseModel):
    city: str
    days: list[int]


async def test_typed_output_grows_for_a_reader_without_the_type_and_starts_again_after_a_retry(
    connect, reader
):
    model = Dictated()
    agent = Agent("planner", model=model, output=Trip, retries=Retry(initial=0))
    async with connect(agent) as rt, connect(worker=False) as client:
        stream = (await reader(rt, client).start("planner", "go")).stream()
        await anext(stream)

        async def after(*words):
            for word in words:
                model.words.put_nowait(word)
            return (await until(stream, "output.partial")).data["output"]

        assert await after('{"city": "Ber') == {"city": "Ber"}
        assert await after(ModelError("cut", retryable=True), '```json\n{"city": "Os') == {"city": "Os"}
        assert await after('lo", "days": [1, ') == {"city": "Oslo", "days": [1]}
        assert await after("2]}\n```", None) == {"city": "Oslo", "days": [1, 2]}
        assert (await until(stream, "run.completed")).data["output"] == {"city": "Oslo", "days": [1, 2]}


async def test_partial_outputs_add_up_in_proportion_to_the_reply(monkeypatch):
    monkeypatch.setattr("perdure.fabric.engine.effects.live_text.TICK", 0)  # so no deltas are gathered
    model = Dictated()
    names = [f"name {number}" for number in range(1000)]
    text = json.dumps({"value": names})
    async with perdure.connect("memory://", agents=[Agent("a", model=model, output=list[str])]) as rt:
        stream = (await rt.start("a", "go")).stream()
        await anext(stream)
        events = []
        for start in range(0, len(text), 10):
            model.words.put_nowait(text[start : start + 10])
            while (event := await anext(stream)).kind != "text.delta":
                events.append(event)
        model.words.put_nowait(None)
        events += [event async for event in stream]
    outputs = [each.data["output"] for each in events if each.kind == "output.partial"]
    assert outputs[-1] == names and len(outputs) > 50
    assert len(json.dumps(outputs)) < 35 * len(text)


async def test_an_agent_without_a_type_gives_no_partial_output_of_its_json():
    model = Dictated()
    async with perdure.connect("memory://", agents=[Agent("a", model=model)]) as rt:
        stream = (await rt.start("a", "go")).stream()
        await anext(stream)
        model.words.put_nowait('{"city": "Oslo"}')
        await until(stream, "text.delta")
        model.words.put_nowait(None)
        assert [event.kind async for event in stream] == ["model.completed", "run.completed"]


async def test_a_cancelled_child_that_only_waited_for_a_model_is_not_said_to_have_acted():
    model = Dictated()
    helper = Agent("helper", model=model)
    desk = Agent("desk", model=ScriptedModel([call("helper", input="x")]), tools=[helper])
    async with perdure.connect("memory://", agents=[desk]) as rt:
        run = await rt.start(desk, "go")
        stream = run.stream()
        await until(stream, "child.started")
        await run.cancel()
        message = (await until(stream, "child.failed")).data["message"]
    assert "was cancelled" in message and "taken effect" not in message
