"""Staying with one run until it ends, or needs a person who is not here."""

import asyncio
import signal
from typing import Any

from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.kernel.runtime.records import Status
from perdure.serving.cli.interview import Interview
from perdure.serving.cli.narrator import Narrator
from perdure.serving.cli.signals import unless_signalled
from perdure.serving.cli.terminal import err

LOOK_AGAIN = 0.05


class Attendant:
    def __init__(self, rt: Runtime, run: Run[Any], *, live: bool, interactive: bool) -> None:
        self._run = run
        self._interview = Interview(rt) if interactive else None
        self.narrator = Narrator(run, live)
        self.signal: signal.Signals | None = None

    async def attend(self) -> RunState:
        """The state of the run, or of the one ahead of it on its thread if that one needs a person."""
        try:
            async with asyncio.TaskGroup() as group:
                narrating = group.create_task(self.narrator.narrate())
                state = await self._until_stopped()
                if not state.status.ended:
                    narrating.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return state

    async def _until_stopped(self) -> RunState:
        outcome = await unless_signalled(self._follow())
        if isinstance(outcome, RunState):
            return outcome
        self.signal = outcome
        if outcome is not signal.SIGINT:
            return await self._run.state()
        await self._run.cancel("Ctrl-C")
        # From here a second Ctrl-C is a crash like any other, and the cancel is already stored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self.narrator.end_line()
        err.say("Cancelling. A `once` tool in flight finishes first. Ctrl-C again quits at once.")
        return await self._at_rest()

    async def _follow(self) -> RunState:
        while True:
            state = await self._run.wait(ahead=True)
            if state.status.ended:
                return state
            if self._interview and state.requests:
                if await self._ask(self._interview, state):
                    continue
                self._interview = None
            if (state := await self._at_rest()).paused or state.status.ended:
                return state

    async def _ask(self, interview: Interview, state: RunState) -> bool:
        own = state.id == self._run.id
        async with self.narrator.silent(state.requests[:1] if own else ()):
            if not own:
                err.say(f"Run {state.id} is ahead on this thread, and needs a person.")
            return await interview.settle(state.requests[0])

    async def _at_rest(self) -> RunState:
        """A request does not stop the calls beside it. They get to finish, or to open their own."""
        while (state := await self._run.wait(ahead=True)).status in (Status.QUEUED, Status.RUNNING):
            await asyncio.sleep(LOOK_AGAIN)
        return state
