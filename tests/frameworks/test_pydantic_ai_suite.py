"""Pydantic AI's own suite for durable engines.

To recover a run, the engine here rewinds it: a new run replays the first one's log up to an event.
"""

from contextlib import AsyncExitStack

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import perdure
from perdure.frameworks.pydantic_ai.durability import Durability
from tests.support.waiting import logged

UNITS = ("model.completed", "tool.completed", "value.computed")


class Engine:
    name = "Perdure"

    def __init__(self, stack):
        self._stack = stack

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        guest = perdure.durable(agent)
        self._rt = await self._stack.enter_async_context(perdure.connect("memory://", agents=[guest]))
        return await self._outcome(await self._rt.start(guest, prompt))

    async def recover(self, run, *, after=None):
        first = await self._rt.get(run.id)
        events = await logged(first)
        last_kept = [each for each in events if each.kind in UNITS][:after][-1]
        return await self._outcome(await first.rewind(to=last_kept.seq + 1))

    async def _outcome(self, run):
        try:
            output = await run.result()
        except perdure.RunFailed as failure:
            output = failure
        events = await logged(run)
        units = [each.data["key"] for each in events if each.kind in UNITS]
        failed = [each.data["key"] for each in events if each.kind == "tool.failed"]
        return EngineRun(run.id, output, units, failed=failed)


class TestPerdure(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        async with AsyncExitStack() as stack:
            yield Engine(stack)
