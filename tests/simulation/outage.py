"""A provider that is down or out of quota for a while, and an agent that keeps the default retries."""

import asyncio

from perdure import Agent, ModelError, Retry
from perdure.testing import FunctionModel
from tests.simulation.loop import PROCESS

CHECKS = {"outage_fails_no_run": "A run whose provider comes back completes, however many tries that took."}
LIMITS = {"models": {"provider:model": {"requests_per_minute": 120}}}


async def _reply(messages):
    process = PROCESS.get()
    await process.passing(2)
    process.world.outage.answer_or_raise()
    return "Done."


class HostedModel(FunctionModel):
    """With these names, workers share what they learn of it."""

    server_url = "https://provider.invalid"
    qualified_name = "provider:model"


patient = Agent("patient", model=HostedModel(_reply), retries=Retry(initial=0.1))


class Outage:
    def __init__(self, world):
        self._world = world
        self._ends_at = 0

    async def start_runs(self, rt):
        rng = self._world.rng
        self._ends_at = self._world.loop.now + 4 * rng.random()
        for number in range(rng.randint(1, 3)):
            await rt.start(patient, "Hello.", id=f"run-patient{number}")
            await asyncio.sleep(0.3 * rng.random())

    def answer_or_raise(self):
        world = self._world
        if world.loop.now >= self._ends_at:
            return
        world.fault("provider outage")
        code, retry_after = world.rng.choice(
            [("model_unavailable", None), ("rate_limited", None), ("rate_limited", 1)]
        )
        raise ModelError("The provider is down.", code, retryable=True, retry_after=retry_after)

    def at_the_end(self):
        for run in self._world.tables.runs.values():
            if run.agent == patient.name:
                self._world.checks.expect("outage_fails_no_run", run.status == "completed", run.reason)
