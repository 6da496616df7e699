"""One run from its start to its end, on a worker that may die and on the one after it."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from perdure.fabric.manual_clock import ManualClock
from perdure.fabric.run import MAX_LISTED, Run
from perdure.fabric.runtime import Runtime
from perdure.fabric.states import UNFINISHED
from perdure.fabric.storage.store import logger
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.infrastructure.serving_factory import connect
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.records import Status
from perdure.testing.crashes.crash_points import CrashPoints
from perdure.testing.crashes.person import SimulatedPerson
from perdure.testing.settling import settle

__tracebackhide__ = True

MAX_WAITS = 1000
"""How often a trial's runs may wait for a time or a person. More is taken for a workflow that never ends."""


class Failure(Exception):
    """A trial went wrong, and the message says all that a traceback could."""


@dataclass(frozen=True, kw_only=True)
class Case:
    agent: AgentProtocol[Any]
    input: Any
    agents: Sequence[AgentProtocol[Any]]
    signals: Mapping[str, Any]
    person: SimulatedPerson
    options: StartOptions


class Trial:
    def __init__(self, case: Case, crash_points: CrashPoints, deps: Any) -> None:
        self._case = case
        self._crash_points = crash_points
        self._deps = deps
        self._backend: Backend = InMemoryBackend()
        self._clock = ManualClock()
        self.failures: list[str] = []
        """A line for each tool call that failed, and each signal that was skipped."""
        self.errors: list[str] = []
        """The calls among those that were not just denied or abandoned."""
        self.guesses: list[str] = []
        self._miscalled = False
        self._skipped = False

    async def play(self) -> tuple[str, str, Any]:
        """Run until nothing more can happen, and give the run's status, reason and output."""
        case = self._case
        crash_points = self._crash_points
        agents = [case.agent, *case.agents]
        async with connect(self._backend, agents=agents, worker=False, clock=self._clock) as client:
            run = await client.start(case.agent, case.input, **case.options)
            for name, value in case.signals.items():
                await run.signal(name, value)
            try:
                await self._run_worker(client, crash_points)
                if crash_points.dead.is_set():
                    await self._backend.scheduler.reap("", self._clock.now())
                    successor = CrashPoints(None)
                    successor.calls = crash_points.calls
                    successor.invoked = crash_points.invoked
                    await self._run_worker(client, successor)
                elif crash_points.raised and (await run.state()).status is Status.FAILED:
                    await run.resume()  # as its operator would
                    await self._run_worker(client, crash_points)
            finally:
                await self._read_logs(client)
            if self._miscalled:
                raise Failure("The model called an unknown tool, or gave invalid arguments. Mend its script.")
            return await _ending(client, run, self._skipped)

    async def _read_logs(self, client: Runtime) -> None:
        for run in await self._backend.runs.find("default", statuses=frozenset(Status), limit=MAX_LISTED):
            async for event in (await client.get(run.id)).events(follow=False):
                data = event.data
                if event.kind == Kind.SIGNAL_SKIPPED:
                    self._skipped = True
                    self.failures.append(f"A signal was skipped: {data['message']}")
                elif event.kind in (Kind.TOOL_FAILED, Kind.CHILD_FAILED):
                    line = f"A call of {data['tool']} failed: {data['type']}: {data['message'][:500]}"
                    self.failures.append(line)
                    self._miscalled |= data["type"] in ("UnknownTool", "InvalidArguments")
                    if data["type"] != "Denied" and not data.get("closed"):
                        self.errors.append(line)

    async def _run_worker(self, client: Runtime, crash_points: CrashPoints) -> None:
        """Run a worker until it dies at its crash point, or nothing is left to do."""

        def unexpected(record: logging.LogRecord) -> bool:
            """Every trial would warn of its death and its requests, and bury the one failure."""
            return record.levelno > logging.WARNING

        async with AsyncExitStack() as stack:
            logger.addFilter(unexpected)
            stack.callback(logger.removeFilter, unexpected)
            worker = await stack.enter_async_context(
                connect(
                    crash_points.view_of(self._backend),
                    agents=[self._case.agent, *self._case.agents],
                    deps=self._deps,
                    clock=self._clock,
                    middleware=[crash_points],
                    settings={"drain": 0},
                )
            )
            driving = asyncio.create_task(self._drive(client, worker, crash_points))
            dying = asyncio.create_task(crash_points.dead.wait())
            try:
                await asyncio.wait([driving, dying], return_when=asyncio.FIRST_COMPLETED)
            finally:
                driving.cancel()
                dying.cancel()
                await asyncio.wait([driving, dying])
            await crash_points.wait_for_calls()
            if not driving.cancelled():
                driving.result()

    async def _drive(self, client: Runtime, worker: Runtime, crash_points: CrashPoints) -> None:
        """Whenever the worker is idle, settle a request or else move the clock to the next timer."""
        for _ in range(MAX_WAITS):
            await settle(worker)
            # One at a time, because a decision may withdraw the other requests.
            for request in await client.requests():
                if await self._case.person.decide(client, request, crash_points, self.guesses):
                    break
            else:
                runs = await self._backend.runs.find("default", statuses=UNFINISHED, limit=MAX_LISTED)
                if not (times := [run.wake_at for run in runs if run.wake_at is not None]):
                    return
                await self._clock.advance(max(min(times) - self._clock.now(), 0.001))
        raise Failure(f"The run has not ended after {MAX_WAITS:,} waits. Give it an input that ends.")


async def _ending(client: Runtime, run: Run[Any], skipped: bool) -> tuple[str, str, Any]:
    for each in await client.runs(status="blocked"):
        if not each.requests:
            raise Failure(f"A run of {each.agent} is blocked: {_without_a_deploy(each.reason)}")
    state = await run.state()
    if not state.status.ended:
        kind = state.requests[0].kind if state.requests else ""
        option = {"approval": "approve", "question": "answer", "doubt": "resolve"}.get(kind, "signals")
        advice = "Correct the type in signals=" if skipped and not kind else f"Give crash_test {option}="
        raise Failure(f"The run is {state.status} for good: {state.reason}. {advice}.")
    return state.status, state.reason, await run.result() if state.status == "completed" else None


def _without_a_deploy(reason: str) -> str:
    """The code is the same on both workers, so the runtime's advice on deploys would mislead."""
    if not reason.startswith("diverged"):
        return reason
    return (
        f"{reason.partition(' It goes on by itself')[0]} The body does not repeat itself. Use ctx.random(), "
        "ctx.now() and ctx.uuid(), and read anything else that changes in a tool."
    )
