"""Streams of runs that have more open children than a cursor lists."""

import asyncio
import base64
import json
from collections import Counter
from contextlib import aclosing

import pytest

import perdure
from perdure import Agent, Context, InvalidInput, RunNotFound, Text, workflow
from perdure.fabric.views.cursor import MAX_LISTED
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.kernel import LLMResponse
from perdure.testing import settle
from tests.support.waiting import eventually

WIDE = 2 * MAX_LISTED + 5


@workflow
async def leaf(ctx: Context) -> None:
    await ctx.receive("first")
    await ctx.receive("second")


@workflow
async def fan(ctx: Context, input: tuple[str, int]) -> None:
    agent, width = input
    inputs = () if agent == "leaf" else ("go",)
    await asyncio.gather(*(ctx.call(agent, *inputs, id=f"{ctx.run_id}-{n:04}") for n in range(width)))


async def signal(rt, run, name, numbers):
    for n in numbers:
        await (await rt.get(f"{run.id}-{n:04}")).signal(name)


async def streamed(rt, width):
    """A fan-out's events, read while all of its children are open and move out of order."""
    run = await rt.start(fan, ("leaf", width))
    events = []

    async def read():
        async for event in run.stream():
            events.append(event)

    async with asyncio.TaskGroup() as group:
        group.create_task(read())
        await eventually(lambda: sum(each.kind == "run.started" for each in events) == width + 1)
        await signal(rt, run, "first", reversed(range(width)))
        await signal(rt, run, "second", [*range(0, width, 2), *range(1, width, 2)])
    return run, events


def by_run(events):
    kinds = {}
    for event in events:
        kinds.setdefault(event.run_id, []).append(event.kind)
    return kinds


def fields_of(cursor):
    return json.loads(base64.urlsafe_b64decode(cursor))


def cursor_of(fields):
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


def count_calls(backend):
    calls = Counter()

    def counted(name, method):
        def call(*arguments):
            calls[name] += 1
            return method(*arguments)

        return call

    for member, name in [("events", "read"), ("runs", "get"), ("runs", "beneath"), ("blobs", "put")]:
        reader = getattr(backend, member)
        setattr(reader, name, counted(name, getattr(reader, name)))
    return calls


@pytest.mark.slow
async def test_a_wide_stream_goes_on_from_its_cursors_in_another_runtime(connect, kind):
    async with connect(fan, leaf) as rt, connect(worker=False) as other:
        run, events = await streamed(rt, WIDE)
        there = await other.get(run.id)
        logged = by_run([each async for each in there.stream()])
        assert by_run(events) == logged
        for cut in range(1, len(events), 7 if kind == "memory" else 60):
            rest = [each async for each in there.stream(events[cut - 1].cursor)]
            assert by_run(events[:cut] + rest) == logged
            # And from a cursor of that second stream.
            half = len(rest) // 2 + 1
            last = [each async for each in there.stream(rest[half - 1].cursor)]
            assert by_run(events[:cut] + rest[:half] + last) == logged


@pytest.mark.slow
async def test_cursors_stay_short_and_checkpoints_grow_with_the_events():
    stored = []
    for width in (40, 200):
        backend = InMemoryBackend()
        async with perdure.connect(backend, agents=[fan, leaf]) as rt:
            run, events = await streamed(rt, width)
            assert max(len(each.cursor) for each in events) < 1200
            stored.append(sum(map(len, backend._tables.blobs["default", run.id].values())) / len(events))
    assert max(stored) < 100


async def test_checkpoints_are_erased_with_the_run(connect):
    async with connect(fan, leaf) as rt:
        run, events = await streamed(rt, WIDE)
        checkpoint = fields_of(events[-1].cursor)[""]
        assert await rt._store.blobs.get("default", run.id, checkpoint)
        await rt.prune(older_than=0)
        assert await rt._store.blobs.get("default", run.id, checkpoint) is None
        with pytest.raises(RunNotFound):
            await anext(run.stream(events[-1].cursor))


async def test_a_cursor_of_the_last_release_lists_every_child_and_still_works():
    async with perdure.connect("memory://", agents=[fan, leaf]) as rt:
        run, events = await streamed(rt, WIDE)
        children = {f"{run.id}-{n:04}": [1, 1, "", 0] for n in range(WIDE)}
        starts = [each.seq async for each in run.events(follow=False) if each.kind == "child.started"]
        rest = by_run(
            [each async for each in run.stream(cursor_of({run.id: [starts[-1], 1, "", 0], **children}))]
        )
        assert [rest[id] for id in children] == [by_run(events)[id][1:] for id in children]


async def test_names_that_a_reader_adds_to_a_cursor_are_never_stored():
    backend = InMemoryBackend()
    async with perdure.connect(backend, agents=[fan, leaf]) as rt:
        run, events = await streamed(rt, 3 * WIDE)
        widest = [each for each in events if each.kind == "run.started"][-1]
        added = {f"made-up-{n}": None for n in range(MAX_LISTED + 1)}
        assert [each async for each in run.stream(cursor_of({**fields_of(widest.cursor), **added}))]
        assert not any(b"made-up" in blob for blob in backend._tables.blobs["default", run.id].values())


async def test_a_narrow_stream_stores_nothing():
    backend = InMemoryBackend()
    async with perdure.connect(backend, agents=[fan, leaf]) as rt:
        await streamed(rt, MAX_LISTED)
    assert not backend._tables.blobs


async def test_an_idle_stream_makes_no_query_for_each_child_and_needs_no_hints():
    backend = InMemoryBackend()
    backend.notifier.send = lambda hint, sender: None
    calls, events, settings = count_calls(backend), [], {"poll": 0.01}

    async def read(stream):
        async for event in stream:
            events.append(event)

    async with (
        perdure.connect(backend, agents=[fan, leaf], settings=settings) as rt,
        perdure.connect(backend, worker=False, settings=settings) as other,
    ):
        run = await rt.start(fan, ("leaf", 100))
        await settle(rt)
        reading = asyncio.create_task(read((await other.get(run.id)).stream()))
        await eventually(lambda: calls["beneath"] > 2)
        calls.clear()
        await eventually(lambda: calls["beneath"] > 5)
        assert calls.total() <= 4 * calls["beneath"]
        events.clear()
        await signal(rt, run, "first", [77])
        assert (await eventually(lambda: events))[0].run_id == f"{run.id}-0077"
        await run.cancel()
        await reading


async def test_the_live_text_of_many_children_stores_nothing_and_adds_up_after_any_cursor():
    words = [f"{n} " for n in range(6)]
    spoken = asyncio.Barrier(WIDE + 1)

    class Chorus:
        async def generate(self, request, on_text):
            for word in words:
                await spoken.wait()
                on_text(word)
            await spoken.wait()
            return LLMResponse((Text("".join(words) + "end"),))

    def texts(events):
        shown = {}
        for event in events:
            if event.kind == "text.delta":
                shown[event.run_id] = shown.get(event.run_id, "") + event.data["text"]
            elif event.kind == "text.reset":
                shown[event.run_id] = ""
        return list(shown.values())

    backend = InMemoryBackend()
    calls, events, puts = count_calls(backend), [], []
    async with perdure.connect(backend, agents=[fan, Agent("singer", model=Chorus())]) as rt:
        run = await rt.start(fan, ("singer", WIDE))
        async with aclosing(run.stream()) as stream:
            while sum(each.kind == "run.started" for each in events) <= WIDE:
                events.append(await anext(stream))
            for said in range(1, len(words) + 1):
                await spoken.wait()
                while texts(events) != ["".join(words[:said])] * WIDE:
                    events.append(await anext(stream))
                puts.append(calls["put"])
            await spoken.wait()
            events += [each async for each in stream]
        assert puts[1] == puts[-1]
        for cut in range(1, len(events), 7):
            rest = [each async for each in run.stream(events[cut - 1].cursor)]
            assert texts(events[:cut] + rest) == ["".join(words) + "end"] * WIDE


async def test_a_cursor_opens_no_checkpoint_or_run_of_another_tree():
    async with perdure.connect("memory://", agents=[fan, leaf]) as rt:
        theirs, events = await streamed(rt, WIDE)
        mine, _ = await streamed(rt, 1)
        checkpoint = fields_of(events[-1].cursor)[""]
        for fields in [{"": checkpoint}, {"": "other"}, {"": 1}, {theirs.id: [0, 1, "", 0]}]:
            cursor = cursor_of({mine.id: [0, 1, "", 0], **fields})
            with pytest.raises(InvalidInput, match="no cursor"):
                await anext(mine.stream(cursor))
