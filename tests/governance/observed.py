"""Agents for the telemetry tests. Each process that runs them exports to the test's receiver."""

import asyncio

from opentelemetry import trace

import perdure
from perdure import Agent, Usage, block_tools, tool, workflow
from perdure.testing import ScriptedModel, call


@tool(effect="read")
def look(query: str) -> str:
    """Look something up."""
    with trace.get_tracer("app").start_as_current_span("select"):
        return "private result"


@tool(effect="read")
async def broken() -> str:
    """Fail."""
    raise ValueError("the key hunter2 is wrong \ud800")


@tool(effect="read")
async def banned() -> str:
    """Never run."""
    return ""


@tool(effect="idempotent")
async def slow(ctx: perdure.ToolContext) -> str:
    """Hang the first time."""
    trace.get_tracer("app").start_span(f"inside {ctx.attempt}").end()
    if ctx.attempt == 1:
        await asyncio.Event().wait()
    return "done"


PRICED = Usage(10, 2, cost=0.25)
clerk = Agent(
    "clerk",
    model=ScriptedModel(
        [[call("look", query="private query"), call("broken"), call("banned")], "private reply"], usage=PRICED
    ),
    tools=[look, broken, banned],
    policy=block_tools("banned"),
)
helper = Agent("helper", model=ScriptedModel([call("slow"), "ok"], usage=PRICED), tools=[slow])


@workflow
async def job(ctx: perdure.Context, input: str) -> str:
    await ctx.call(look, query=input)
    await ctx.call(helper, input)
    return await ctx.ask("Go on?")
