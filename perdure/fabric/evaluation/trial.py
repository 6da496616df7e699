"""One case, from its start to its end, on a runtime of its own."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from perdure.fabric.commands import starting
from perdure.fabric.commands.origin import Origin
from perdure.fabric.commands.starting import Start
from perdure.fabric.log.events import MODEL_RETRYING, TIMER_STARTED
from perdure.fabric.manual_clock import ManualClock
from perdure.fabric.recordings.format import Recording
from perdure.fabric.recordings.values import unpacked
from perdure.fabric.run import MAX_LISTED
from perdure.fabric.runtime import Runtime
from perdure.fabric.states import UNFINISHED
from perdure.kernel.agent.bounds import Budget
from perdure.kernel.core.identity import Caller
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.storage.codec import ObjectCodec

SPARE_WAITS = 1000
"""How often a case may wait, beyond ten times for each recorded call. More is taken for an endless loop."""


def start_of(recording: Recording, agent: str, codec: ObjectCodec) -> Start:
    """The recorded run's start, for today's agent. Raises `InvalidInput` or `ConfigError`."""
    caller = recording.caller
    asked = starting.checked_start(
        agent,
        codec.stored(unpacked(recording.input, codec), "The input"),
        recording.started_at.timestamp(),
        id=recording.id,
        thread=recording.thread,
        caller=Caller(caller.id, caller.trust, caller.roles),
        metadata={name: unpacked(each, codec) for name, each in recording.metadata.items()},
        budget=Budget(**cast(Any, recording.budget)),
    )
    data = asked.data.copy()
    data.update(Origin(group="recorded" if recording.in_group else "").fields())  # type: ignore[typeddict-item]
    if recording.topic is not None:
        data["topic"] = recording.topic
    return replace(asked, data=data)


class Trial:
    """Whenever nothing can run, the clock jumps to the next thing that is due."""

    def __init__(self, rt: Runtime, clock: ManualClock, recording: Recording) -> None:
        self._rt = rt
        self._store = rt._store
        self._clock = clock
        self._recording = recording
        after = recording.cancelled_after
        self._cancel_at = None if after is None else clock.now() + after

    async def play(self, start: Start, timeout: float) -> str:
        """Run the case. Gives the reason why it did not end, or "" if it did."""
        await starting.start(self._store, self._recording.tenant, start)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._drive()
        return f"It took more than the timeout of {timeout:g} s."

    async def _drive(self) -> str:
        recording = self._recording
        waits = SPARE_WAITS + 10 * sum(len(run.calls) for run in recording.runs)
        for _ in range(waits):
            await self._until_idle()
            if (await self._store.run(recording.tenant, recording.id)).status.ended:
                return ""
            runs = await self._store.runs.find(recording.tenant, statuses=UNFINISHED, limit=MAX_LISTED)
            first = min((run for run in runs if run.wake_at), key=lambda run: run.wake_at or 0, default=None)
            due = first.wake_at if first else None
            if self._cancel_at is not None and (due is None or self._cancel_at <= due):
                await self._advance_to(self._cancel_at)
                self._cancel_at = None
                await (await self._rt.get(recording.id)).cancel()
            elif first and due:
                if await self._waits_for_its_model(first):  # the provider is real, so this pause must be
                    await asyncio.sleep(due - self._clock.now())
                await self._advance_to(due)
            else:
                return self._why_stuck(runs[0])  # the newest, for which the others wait
        return f"It had not ended after {waits:,} waits."

    async def _until_idle(self) -> None:
        worker = self._rt._worker
        assert worker is not None
        pause = 0.001
        # Twice, because a run may be woken between the worker's claim and its look at the leases.
        while not (await worker.is_idle() and await worker.is_idle()):
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.05)  # a live model takes seconds

    async def _advance_to(self, when: float) -> None:
        await self._clock.advance(max(when - self._clock.now(), 1e-6))

    async def _waits_for_its_model(self, run: RunRecord) -> bool:
        last = await self._store.events.last(run.tenant, run.id)
        assert last is not None
        if last.kind == TIMER_STARTED.kind:
            return "held_since" in await self._store.data(run.tenant, run.id, last)
        return last.kind == MODEL_RETRYING.kind

    def _why_stuck(self, run: RunRecord) -> str:
        if run.agent not in self._rt._services.agents:
            return f"It calls the agent {run.agent}, which this code lacks. Add it to the App's agents."
        if run.status is Status.BLOCKED:
            return f"A run of {run.agent} is blocked: {run.reason}"
        return f"A run of {run.agent} would wait for ever for {run.reason}."
