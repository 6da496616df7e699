"""Pydantic AI: a plain agent, in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.usage import RequestUsage

from benchmarks import workload


async def reply(messages: list[Any], info: AgentInfo) -> ModelResponse:
    move = workload.decide(messages[0].parts[0].content, len(messages), messages[-1].parts[0].content)
    part = ToolCallPart("add", move.arguments, move.call_id) if move.answer is None else TextPart(move.answer)
    # Without a usage, FunctionModel would estimate one from the whole history.
    return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    agent = Agent(FunctionModel(reply), tools=[workload.adder(sample.case.payload)])

    async def run(run_id: str, prompt: str) -> str:
        return (await agent.run(prompt)).output

    yield run
