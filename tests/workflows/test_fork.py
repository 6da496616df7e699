"""Copying the start of a thread."""

import asyncio

import pytest

from perdure import Agent, Conflict, InvalidInput, tool
from perdure.testing import FunctionModel, ScriptedModel, call

counter = Agent("counter", model=FunctionModel(lambda messages: str(len(messages))))


async def test_a_fork_has_whole_calls_the_speaker_and_no_effects(connect):
    done = []

    @tool
    async def fetch() -> str:
        done.append(1)
        return "x" * 70_000

    model = ScriptedModel([[call("fetch"), call("transfer_to_counter")]])
    front = Agent("front", model=model, tools=[fetch], handoffs=[counter])
    async with connect(front) as rt:
        await rt.run(front, "go", thread="a")
        said = await rt.history(front, "a")
        await rt.fork(front, "a", at=said[1].id, to="b")
        await rt.delete(front, "a")
        copies = await rt.history(front, "b")
        assert [each.blocks for each in copies] == [each.blocks for each in said[:4]]
        await rt.fork(front, "b", at=copies[-1].id, to="c")
        assert [await rt.run(front, "on", thread=each) for each in "bc"] == ["5", "5"] and done == [1]


async def test_a_thread_takes_one_fork_and_another_once_it_is_deleted(connect):
    async with connect(counter) as rt:
        await rt.run(counter, "go", thread="a")
        ids = [each.id for each in await rt.history(counter, "a")]
        forks = (rt.fork(counter, "a", at=id, to="b") for id in ids)
        outcomes = await asyncio.gather(*forks, return_exceptions=True)
        assert {type(each) for each in outcomes} == {type(None), Conflict}
        await rt.delete(counter, "b")
        for length in ("3", "5"):
            await rt.fork(counter, "a", at=ids[1], to="b")
            assert await rt.run(counter, "on", thread="b") == length
        with pytest.raises(Conflict):
            await rt.fork(counter, "a", at=ids[0], to="a")
        with pytest.raises(InvalidInput, match="no message"):
            await rt.tenant("other").fork(counter, "a", at=ids[0], to="c")


async def test_a_call_without_its_result_is_not_forked(connect):
    @tool(approval=True)
    async def pay() -> None: ...

    clerk = Agent("clerk", model=ScriptedModel([call("pay")]), tools=[pay])
    async with connect(clerk) as rt:
        await (await rt.start(clerk, "go", thread="a")).wait()
        with pytest.raises(InvalidInput, match="without results"):
            await rt.fork(clerk, "a", at=(await rt.history(clerk, "a"))[-1].id, to="b")
