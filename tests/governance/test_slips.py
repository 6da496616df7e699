"""A guard that is written slightly wrong must not silently guard nothing."""

import pytest

import perdure
from perdure import Agent, Augment, ConfigError, InvalidInput, Middleware, block_tools
from perdure.testing import ScriptedModel, call


async def refund() -> str:
    return "refunded"


def clerk(**options):
    return Agent("clerk", model=ScriptedModel([call("refund"), "done"]), tools=[refund], **options)


def test_misnamed_members_are_refused():
    class Guard(Augment):
        policy = (block_tools("refund"),)

    class Watch(Middleware):
        async def on_tool(self): ...

    with pytest.raises(ConfigError, match="`policies`"):
        clerk(augments=[Guard()])
    with pytest.raises(ConfigError, match="does nothing"):
        clerk(middleware=[Watch()])


@pytest.mark.parametrize(("given", "told"), [(({},), "refunded"), ((), "await call(arguments)")])
async def test_tool_middleware_is_awaited_and_told_how_to_call(given, told):
    class Hasty(Middleware):
        async def tool(self, ctx, name, arguments, call):
            return call(*given)

    async with perdure.connect("memory://", agents=[agent := clerk(middleware=[Hasty()])]) as rt:
        await rt.run(agent, "go", thread="t")
        assert told in (await rt.history(agent, "t"))[2].text


async def test_a_network_caller_is_never_taken_for_the_owner():
    async with perdure.connect("memory://", agents=[agent := clerk()]) as rt:
        with pytest.raises(InvalidInput, match="caller="):
            await rt.via("http").start(agent, "go")
