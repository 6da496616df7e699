"""Passing the conversation to another agent."""

import pytest
from pydantic import BaseModel

from perdure import Agent, ConfigError, RunFailed, tool
from perdure.testing import FunctionModel, ScriptedModel, call


class Refund(BaseModel):
    cents: int


@tool(approval=True)
async def pay() -> str:
    return "paid"


def desk(name, *handoffs):
    """It hands over when the last question names another desk."""

    def reply(messages):
        wanted = [each.text for each in messages if each.role == "user"][-1]
        return call(f"transfer_to_{wanted}") if wanted in handoffs else f"{name} here"

    return Agent(name, model=FunctionModel(reply), handoffs=handoffs)


async def test_the_target_keeps_the_thread_until_it_hands_it_back(connect):
    async with connect(desk("front", "billing"), desk("billing", "front")) as rt:
        said = [await rt.run("front", each, thread="t") for each in ("billing", "hi", "front", "hi")]
        assert said == ["billing here", "billing here", "front here", "front here"]
        assert len(await rt.runs()) == 4
        await rt.run("front", "billing", thread="t")
        assert await rt.tenant("other").run("front", "hi", thread="t") == "front here"


async def test_an_endless_cycle_is_stopped_by_the_steps(connect):
    a = Agent("a", model=FunctionModel(lambda _: call("transfer_to_b")), handoffs=["b"])
    b = Agent("b", model=FunctionModel(lambda _: call("transfer_to_a")), handoffs=[a])
    async with connect(b) as rt:
        with pytest.raises(RunFailed) as failure:
            await rt.run(a, "go")
        assert failure.value.code == "budget_exceeded"


async def test_the_targets_tools_and_output_apply_after_a_restart(connect):
    billing = Agent(
        "billing", model=ScriptedModel(["", call("pay"), {"cents": 5}]), tools=[pay], output=Refund
    )
    front = Agent("front", model=ScriptedModel([call("transfer_to_billing")]), handoffs=[billing])
    async with connect(front) as rt:
        [request] = (await (await rt.start(front, "go", id="r")).wait()).requests
    async with connect(front) as rt:
        await rt.approve(request.id)
        assert await (await rt.get("r")).result() == Refund(cents=5)


async def test_only_the_first_handoff_of_a_reply_counts(connect):
    model = ScriptedModel([[call("transfer_to_a"), call("transfer_to_b")]])
    front = Agent("front", model=model, handoffs=[desk("a"), desk("b")])
    async with connect(front) as rt:
        assert await rt.run(front, "go", thread="t") == "a here"
        assert "Only the first" in (await rt.history(front, "t"))[3].text


async def test_the_threads_own_agent_takes_over_from_a_removed_target(connect):
    billing = Agent("billing", model=ScriptedModel(["", call("pay")]), tools=[pay])
    async with connect(desk("front", "billing"), billing) as rt:
        [request] = (await (await rt.start("front", "billing", id="r", thread="t")).wait()).requests
    async with connect(desk("front")) as rt:
        await rt.approve(request.id)
        assert await (await rt.get("r")).result() == "front here"
        assert await rt.run("front", "hi", thread="t") == "front here"


async def test_a_name_that_leads_nowhere_is_refused_at_once(connect):
    with pytest.raises(ConfigError, match="hands off to nobody"):
        async with connect(desk("front", "nobody")):
            pass
