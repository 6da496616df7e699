"""A rolling deploy: workers of two builds, neither of which can replay the other's runs of `billing`."""

import asyncio
from contextlib import suppress
from itertools import cycle

from perdure import Context, ToolFailed, workflow
from perdure import EventKind as Kind
from tests.simulation.tools import pay, send

CHECKS = {"run_finds_its_build": "No run is blocked as diverged while a worker whose code fits it is live."}


def _billing(build):
    @workflow
    async def billing(ctx: Context, labels: list[str]) -> None:
        for tool, label in zip((pay, send, pay), labels, strict=True):
            with suppress(ToolFailed):
                await ctx.call(tool, f"{label}/{build}")
            await ctx.sleep(0.3)

    return billing


BUILDS = {build: _billing(build) for build in ("old", "new")}


class Deploy:
    def __init__(self, world):
        self._world = world
        self.builds = cycle(BUILDS)
        """For the first workers. One that stops is replaced by another of its build."""
        self._build_of = {}
        self._live_since = {}
        self._claimed_at = {}

    async def start_runs(self, rt, labels):
        for number in range(self._world.rng.randint(1, 3)):
            await asyncio.sleep(0.3 * self._world.rng.random())
            await rt.start("billing", [next(labels) for _ in range(3)], id=f"run-billing{number}")

    def _is_live(self, worker):
        expiries = self._world.backend.scheduler._expiry
        return any(each.id == worker and at >= self._world.loop.now for each, at in expiries.items())

    def beats(self, process):
        """The beat has reached the database, which has yet to apply it."""
        self._build_of[process.worker] = process.build
        if not self._is_live(process.worker):
            self._live_since[process.worker] = self._world.loop.now

    def claimed(self, leases):
        for lease in leases:
            self._claimed_at[lease.run.id] = self._world.loop.now

    def diverged(self, run):
        """The run has been blocked. Its worker may not know of one that has come since the claim."""
        self._world.faults["no build fits"] += 1
        checks = self._world.checks
        [(_, first), *_] = checks.events((run.tenant, run.id), Kind.TOOL_STARTED)
        fitting = [
            worker
            for worker, build in self._build_of.items()
            if first["arguments"]["label"].endswith(build)
            and self._is_live(worker)
            and self._live_since[worker] < self._claimed_at[run.id]
        ]
        checks.expect("run_finds_its_build", not fitting, (run.id, fitting))
