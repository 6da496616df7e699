"""Common mistakes in a workflow, and what their author is told."""

from dataclasses import dataclass
from typing import Literal

import pytest

import perdure
from perdure import Agent, Context, workflow
from perdure.kernel.core.errors import ConfigError, InvalidInput, RunFailed
from perdure.testing import ScriptedModel, settle
from tests.support.waiting import reaches

scout = Agent("scout", model=ScriptedModel(["seen"]))


@dataclass
class Trip:
    cities: list[str]


@workflow
async def audit(ctx: Context, trip: Trip) -> None: ...


@workflow
async def forgetful(ctx: Context):
    return ctx.call(scout, "a")


def test_a_first_parameter_that_is_no_context_is_refused():
    async def greet(x: str): ...

    with pytest.raises(ConfigError, match="context as `x: str`"):
        workflow(greet)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda ctx: ctx.ask("q", ["a", "b"]), r"InvalidInput.*Literal\["),
        (lambda ctx: ctx.receive("q", 60), "InvalidInput.*timeout="),
        (lambda ctx: scout("a"), r"await ctx\.call"),
        (lambda ctx: audit(ctx), r"await ctx\.call"),
        (lambda ctx: ctx.call(scout, "a", "b"), "scout takes one input, and was given 2"),
        (lambda ctx: ctx.call(audit, cities=["a"]), "no option cities"),
        (lambda ctx: ctx.call(forgetful), "did not await"),
    ],
)
async def test_a_wrong_call_fails_with_the_way_out(mistake, words):
    @workflow
    async def body(ctx: Context):
        await mistake(ctx)

    async with perdure.connect("memory://", agents=[body, scout, audit, forgetful]) as rt:
        with pytest.raises(RunFailed, match=words):
            await rt.run(body)


async def test_a_workflow_without_an_input_cannot_follow():
    async with perdure.connect("memory://", agents=[forgetful, scout]) as rt:
        with pytest.raises(InvalidInput, match="takes no input"):
            await rt.follow(forgetful, "news")
        assert await rt.publish("news", 1) == 0


async def test_a_parent_says_that_no_worker_has_its_childs_agent():
    @workflow
    async def parent(ctx: Context):
        await ctx.call("scuot", "a")

    async with perdure.connect("memory://", agents=[parent]) as rt:
        assert not (await reaches(await rt.start(parent), "waiting", "no worker has the agent scuot")).paused


async def test_waiting_ends_when_a_descendant_has_diverged(connect, caplog):
    def version(question):
        @workflow
        async def nest(ctx: Context, depth: int):
            if depth:
                return await ctx.call("nest", depth - 1, id=f"level{depth - 1}")
            return await ctx.ask(question, Literal["a", "b"])

        return nest

    async with connect(version("Which?")) as rt:
        [request] = (await (await rt.start("nest", 2, id="root")).wait()).requests
        await settle(rt)
    async with connect(version("Which one?")) as rt:
        await rt.answer(request.id, "a")
        state = await (await rt.get("root")).wait()
        assert state.paused and state.blocked_child == "level0"
        assert all(each in state.reason for each in ("level0 (nest) is blocked", "ctx.patched", "ctx.step"))
    assert "is blocked" in caplog.text and "resume" not in caplog.text
    async with connect(version("Which?")) as rt:
        assert await (await rt.get("root")).result() == "a"
