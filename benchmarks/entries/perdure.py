"""Perdure: an `Agent` with a `once` tool, on default settings."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import perdure
from benchmarks import workload
from perdure.testing import FunctionModel, call


def reply(messages: Sequence[perdure.ChatMessage]) -> str | perdure.ToolUse:
    move = workload.decide(messages[0].text, len(messages), messages[-1].text)
    return call("add", **move.arguments) if move.answer is None else move.answer


def looping(case: workload.Case) -> perdure.Agent[str]:
    return perdure.Agent(
        "tool_loop",
        model=FunctionModel(reply),
        tools=[perdure.tool(effect="once")(workload.adder(case.payload))],
        budget=perdure.Budget(steps=max(case.steps, workload.WARM_UP_STEPS) + 1),
    )


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    agent = looping(sample.case)
    told = (lambda request: workload.note(request.kind)) if workload.JOURNAL else None
    async with perdure.connect(sample.url, agents=[agent], on_request=told) as rt:
        yield lambda run_id, prompt: rt.run(agent, prompt, id=run_id)
