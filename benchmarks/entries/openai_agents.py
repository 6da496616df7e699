"""OpenAI Agents: a plain agent, in memory, with tracing off."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool, set_tracing_disabled
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from benchmarks import workload


class ScriptedModel(Model):
    async def get_response(
        self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any
    ) -> ModelResponse:
        move = workload.decide(input[0]["content"], len(input), input[-1].get("output", ""))
        item: Any
        if move.answer is None:
            item = ResponseFunctionToolCall(
                type="function_call", name="add", call_id=move.call_id, arguments=json.dumps(move.arguments)
            )
        else:
            text = ResponseOutputText(type="output_text", text=move.answer, annotations=[])
            item = ResponseOutputMessage(
                type="message", id="answer", role="assistant", status="completed", content=[text]
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("The workload does not stream.")


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    set_tracing_disabled(True)
    agent = Agent(
        "tool_loop", model=ScriptedModel(), tools=[function_tool(workload.adder(sample.case.payload))]
    )

    async def run(run_id: str, prompt: str) -> str:
        return str((await Runner.run(agent, prompt)).final_output)

    yield run
