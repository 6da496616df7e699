"""An agent that speaks once a test is reading, as a reader who joins during a reply gets it only whole."""

import asyncio
from pathlib import Path

from perdure import Agent, Retry, tool
from perdure.kernel.core.content import ToolUse
from perdure.kernel.llm.client import LLMResponse


@tool(effect="read")
async def ready() -> str:
    while not Path("watched").exists():
        await asyncio.sleep(0.01)
    return "ready"


class _AfterReady:
    def __init__(self, model):
        self._model = model

    async def generate(self, request, on_text):
        if request.messages[-1].role == "user":
            return LLMResponse((ToolUse("ready", {}),))
        return await self._model.generate(request, on_text)


def watched(name, model):
    return Agent(name, model=_AfterReady(model), tools=[ready], retries=Retry(initial=0.01))
