"""Publishing to followers."""

import asyncio
import subprocess
import sys

import pytest

import perdure
from perdure import Agent, Caller, Context, workflow
from perdure.testing import FunctionModel, settle
from tests.support.waiting import eventually


@workflow
async def reader(ctx: Context, n: int) -> list:
    return [n, ctx.metadata["topic"], ctx.caller.id]


async def results(rt, **filters):
    await settle(rt)
    return [await (await rt.get(each.id)).result() for each in reversed(await rt.runs(**filters))]


async def test_each_follower_gets_each_publication_once(connect):
    async with connect(reader) as rt:
        for thread in ("a", "a", "b", None):
            await rt.follow(reader, "news", thread=thread)
        assert await rt.tenant("other").publish("news", 0) == await rt.publish("sport", 0) == 0
        assert [await rt.publish("news", n, id="p", caller=Caller("desk")) for n in (1, 1, 7)] == [3] * 3
        assert await results(rt) == [[1, "news", "desk"]] * 3
        await rt.unfollow(reader, "news", thread="b")
        assert await rt.publish("news", 2) == 2
        assert [each[0] for each in await results(rt, thread="a")] == [1, 2]
        assert len({each.thread for each in await rt.runs()}) == 4


async def test_a_payload_of_the_wrong_type_fails_only_that_follower(connect):
    echo = Agent("echo", model=FunctionModel(lambda messages: messages[-1].text))
    async with connect(reader, echo) as rt:
        for agent in (reader, echo):
            await rt.follow(agent, "news")
        await rt.publish("news", {"a": 1})
        assert [each.replace(" ", "") for each in await results(rt, agent=echo)] == ['{"a":1}']
        assert [each.agent for each in await rt.runs(status="failed")] == ["reader"]


async def test_equal_publications_of_a_workflow_are_distinct_even_across_a_restart(connect):
    @workflow
    async def writer(ctx: Context, again: bool) -> int:
        await ctx.publish("news", 1)
        await ctx.sleep(0.01)
        count = await ctx.publish("news", 1)
        return ctx.restart(False) if again else count

    async with connect(reader, writer) as rt:
        await rt.follow(reader, "news", thread="a")
        assert await rt.run(writer, True, caller=Caller("desk")) == 1
        assert await results(rt, agent=reader) == [[1, "news", "desk"]] * 4


PUBLISHER = """
import asyncio, sys, perdure

async def main():
    async with perdure.connect(sys.argv[1], worker=False) as rt:
        await rt.publish("news", 1)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_worker_finishes_for_a_publisher_that_was_killed_halfway(tmp_path, clock):
    url, threads = f"sqlite:///{tmp_path}/db", [f"{n:05}" for n in range(10_000)]
    async with perdure.connect(url, worker=False) as rt:
        await asyncio.gather(*(rt.follow("reader", "news", thread=each) for each in threads))
        with subprocess.Popen([sys.executable, "-c", PUBLISHER, url]) as publisher:
            try:
                await eventually(lambda: rt.runs(thread="05000"), 300)
            finally:
                publisher.kill()
        assert not await rt.runs(thread=threads[-1])
    await clock.advance(3600)
    async with perdure.connect(url, clock=clock) as rt:  # it lacks the agent, so the runs stay queued
        await settle(rt, timeout=300)
        runs = await rt.runs(limit=10_000)
        assert sorted(each.thread for each in runs) == threads
        assert not await rt.runs(after=runs[-1].id)
