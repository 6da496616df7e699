"""The sweep of `test_sweep.py`, over the calls of other frameworks' agents."""

import gc
from contextlib import ExitStack

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

from perdure import Context, durable, workflow
from perdure.testing import FunctionModel, call, override
from tests.engine import test_sweep

pytestmark = pytest.mark.slow

done = []


async def pay() -> str:
    """Pay."""
    done.append("pay")
    return "paid"


async def instructions() -> str:
    return "Pay."


def of_pydantic_ai(**options):
    return durable(pydantic_ai.Agent("test", name="guest", tools=[pay], instructions=instructions), **options)


def of_langchain():
    return durable(create_agent, name="guest", model=GenericFakeChatModel(messages=iter([])), tools=[pay])


def with_a_subagent():
    payer = agents.Agent("payer", tools=[agents.function_tool(pay)])
    return durable(agents.Agent("guest", tools=[payer.as_tool("payer", "Pays.")]))


GUESTS = {
    "a callback and an approval": lambda: of_pydantic_ai(approval=["pay"]),
    "two equal calls": of_langchain,
    "a sub-agent": with_a_subagent,
}


def calling(*calls):
    return FunctionModel(lambda messages: "Done." if messages[-1].role == "tool" else list(calls))


@pytest.fixture(params=GUESTS)
def kind(request, monkeypatch):
    """Puts a shop with that guest in the place of the sweep's own."""
    guest = GUESTS[request.param]()

    @workflow
    async def job(ctx: Context, kind: str) -> None:
        await ctx.call(guest, "Pay.")

    class Shop:
        def __init__(self):
            done.clear()
            self.done = done
            self.agents = [job, guest]

    monkeypatch.setattr(test_sweep, "Shop", Shop)
    with ExitStack() as models:
        if guest.subagents:
            models.enter_context(override(guest, model=calling(call("payer", input="Pay."))))
            models.enter_context(override(guest.subagents["payer"].agent, model=calling(call("pay"))))
        else:
            models.enter_context(override(guest, model=calling(call("pay"), call("pay"))))
        yield request.param


# Without hints, only the gate stands between a cancel and the call.


async def test_nothing_begins_once_a_cancel_has_returned(kind):
    await test_sweep.test_nothing_begins_once_a_cancel_has_returned(kind, hints=False)


async def test_nothing_is_lost_or_done_twice_when_the_lease_is_lost(kind):
    await test_sweep.test_nothing_is_lost_or_done_twice_when_the_lease_is_lost(kind, hints=False)
    gc.collect()  # a task that was not unwound raises here, which fails the test
