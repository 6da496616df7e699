"""Perdure: an `Agent` with a `once` tool, on default settings."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import perdure
from benchmarks import workload
from perdure.testing import FunctionModel, call


def reply(messages: Sequence[perdure.ChatMessage]) -> str | perdure.ToolUse:
    move = workload.decide(messages[0].text, len(messages), messages[-1].text)
    return call("add", **move.arguments) if move.answer is None else move.answer


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    agent = perdure.Agent(
        "tool_loop",
        model=FunctionModel(reply),
        tools=[perdure.tool(effect="once")(workload.adder(sample.case.payload))],
        budget=perdure.Budget(steps=sample.case.steps + 1),
    )
    async with perdure.connect(sample.url, agents=[agent]) as rt:
        yield lambda run_id, prompt: rt.run(agent, prompt, id=run_id)
