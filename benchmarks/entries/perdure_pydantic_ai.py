"""A Pydantic AI agent on Perdure: `durable(agent)`, whose tool is then `once`, on default settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel

import perdure
from benchmarks import workload
from benchmarks.entries.pydantic_ai import reply


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    agent = Agent(FunctionModel(reply), name="tool_loop", tools=[workload.adder(sample.case.payload)])
    guest = perdure.durable(agent)
    told = (lambda request: workload.note(request.kind)) if workload.JOURNAL else None
    async with perdure.connect(sample.url, agents=[guest], on_request=told) as rt:
        yield lambda run_id, prompt: rt.run(guest, prompt, id=run_id)
