"""A value that is far too large is refused before it is copied, wherever it enters."""

import tracemalloc
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel, Field, SecretStr

import perdure
from perdure import Agent, Context, Unstorable, tool, workflow
from perdure.infrastructure.codec import JsonCodec
from perdure.testing import call
from tests.engine.test_loop import echoing
from tests.support.waiting import reaches

LIMIT = 2**20
TEXT = "x" * (LIMIT // 2)


class Model(BaseModel):
    content: Any = None
    hidden: Any = Field(None, exclude=True)


@dataclass
class Record:
    content: Any


@dataclass(slots=True)
class Slotted:
    content: Any


def shared(double=lambda inner: [inner, inner], levels=40):
    value = "ha"
    for _ in range(levels):
        value = double(value)
    return value


HUGE = {
    "text": lambda: TEXT * 40,
    "bytes": lambda: bytes(20 * LIMIT),
    "one text many times": lambda: [TEXT] * 5000,
    "one key many times": lambda: [{TEXT: 1}] * 5000,
    "one integer many times": lambda: [1 << LIMIT] * 5000,
    "one secret many times": lambda: [SecretStr(TEXT)] * 5000,
    "rows": lambda: [[0] * 1000] * 100_000,
    "lists": shared,
    "tuples": lambda: shared(lambda inner: (inner, inner)),
    "deques": lambda: shared(lambda inner: deque([inner, inner])),
    "dicts": lambda: shared(lambda inner: {1: inner, 2: inner}),
    "mappings": lambda: shared(lambda inner: OrderedDict(a=inner, b=inner)),
    "models": lambda: shared(lambda inner: Model(content=[inner, inner])),
    "in a model": lambda: Model(content=shared()),
    "in a dataclass": lambda: Record(shared()),
    "in slots": lambda: Slotted(shared()),
}


@pytest.mark.parametrize("method", ["encode", "stored", "flatten"])
@pytest.mark.parametrize("name", HUGE)
def test_it_is_refused_in_less_memory_than_the_limit(name, method):
    value = HUGE[name]()
    tracemalloc.start()
    try:
        with pytest.raises(Unstorable, match=r"takes more than 1,048,576 bytes.*max_value_bytes"):
            getattr(JsonCodec(LIMIT), method)(value)
        assert tracemalloc.get_traced_memory()[1] < LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "value",
    [
        [0] * 40_000,
        [""] * 40_000,
        [[]] * 40_000,
        [0.5, None, True, -(10**30)] * 10_000,
        {str(n): n for n in range(20_000)},
        shared(levels=14),
        [Record("text"), Model(content=1, hidden=TEXT)] * 5000,
    ],
    ids=range(7),
)
def test_a_value_that_just_fits_is_stored(value):
    written = JsonCodec(2**29).encode(value)
    assert JsonCodec(len(written)).encode(value) == written


def test_a_cycle_that_branches_is_called_a_cycle():
    value = []
    value += [value, value]
    with pytest.raises(Unstorable, match="a cycle"):
        JsonCodec(LIMIT).stored(Model(content=value))


@tool(effect="read")
async def fetch(anything: Any = None) -> Any:
    return shared()


@workflow
async def job(ctx: Context, where: Any) -> Any:
    match where:
        case "result":
            await ctx.call(fetch)
        case "argument":
            await ctx.call(fetch, shared())
        case "child":
            await ctx.call(job, shared())
        case "publication":
            await ctx.publish("news", shared())
        case "restart":
            ctx.restart(shared())
        case "waits":
            await ctx.ask("What?", Any)
    return shared()


@pytest.mark.parametrize("where", ["result", "argument", "child", "publication", "restart", "output"])
async def test_a_run_that_makes_one_fails_by_name(where):
    async with perdure.connect("memory://", agents=[job]) as rt:
        assert "max_value_bytes" in (await (await rt.start(job, where)).wait()).reason


async def test_a_model_is_told_and_a_client_is_refused():
    agent = Agent("a", model=echoing(call("fetch")), tools=[fetch])
    async with perdure.connect("memory://", agents=[agent, job]) as rt:
        assert "max_value_bytes" in await rt.run(agent, "go")
        run = await rt.start(job, "waits")
        await reaches(run, "waiting")
        [question] = await rt.requests()
        for give in (
            lambda value: rt.start(job, value),
            lambda value: rt.start(agent, value),
            lambda value: rt.start(job, 1, metadata={"a": value}),
            lambda value: rt.publish("news", value),
            lambda value: rt.schedule("daily", job, value, cron="0 0 * * *"),
            lambda value: rt.schedule("daily", agent, value, cron="0 0 * * *"),
            lambda value: rt.answer(question.id, value),
            lambda value: run.signal("go", value),
        ):
            with pytest.raises(Unstorable, match="max_value_bytes"):
                await give(shared())
