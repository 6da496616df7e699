"""A Pydantic AI agent on DBOS: `DBOSDurability` in a workflow that is called directly, with no queue.

That capability records model calls and leaves function tools alone, so the tool is made a step.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.function import FunctionModel

from benchmarks import workload
from benchmarks.entries.dbos import launched
from benchmarks.entries.pydantic_ai import reply


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    add = DBOS.step()(workload.adder(sample.case.payload))
    agent = Agent(FunctionModel(reply), name="tool_loop", tools=[add], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def tool_loop(prompt: str) -> str:
        return (await agent.run(prompt)).output

    async def run(run_id: str, prompt: str) -> str:
        with SetWorkflowID(run_id):
            return await tool_loop(prompt)

    with launched(sample):
        yield run
