"""Staying with one run until it ends, or needs a person who is not here."""

import asyncio
import signal
from collections.abc import Collection
from typing import Any

from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import tree
from perdure.serving.cli.interview import Interview
from perdure.serving.cli.narrator import Narrator
from perdure.serving.cli.signals import unless_signalled
from perdure.serving.cli.terminal import err

LOOK_AGAIN, LOOK_AT_LEAST = 0.05, 1.0
"""The seconds between two looks, which double from the first to the second while nothing changes."""


class Attendant:
    def __init__(
        self, rt: Runtime, run: Run[Any], agents: Collection[str], *, live: bool, interactive: bool
    ) -> None:
        """`agents` are those that this process can execute."""
        self._rt, self._run, self._agents = rt, run, agents
        self._interview = Interview(rt) if interactive else None
        self.narrator = Narrator(run.id, live, agents)
        self.signal: signal.Signals | None = None

    async def attend(self) -> RunState:
        """The state of the run, or of the one ahead of it on its thread if that one needs a person."""
        try:
            async with asyncio.TaskGroup() as group:
                narrating = group.create_task(self.narrator.narrate(self._run.stream()))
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
        read: dict[str, int] = {}
        before, pause = None, LOOK_AGAIN
        while not (state := await self._run.wait(ahead=True)).status.ended:
            read.setdefault(state.id, 0)
            # The runs are read one by one, and one may wake another meanwhile, so two looks must agree.
            now = await self._unfinished(read)
            if now == before and state in now and not any(map(self._is_busy, now)):
                break
            before, pause = now, min(pause * 2, LOOK_AT_LEAST) if now == before else LOOK_AGAIN
            await asyncio.sleep(pause)
        return state

    async def _unfinished(self, read: dict[str, int]) -> list[RunState]:
        """`read` has each unfinished run that is known, and how far its log was searched for children."""
        states, ids = [], list(read)
        for id in ids:
            run = await self._rt.get(id)
            if (state := await run.state()).status.ended:
                del read[id]
                continue
            states.append(state)
            if events := [event async for event in run.events(read[id], follow=False)]:
                read[id] = events[-1].seq
            new = [each for each, detached in tree.started(events).items() if not (detached or each in read)]
            read |= dict.fromkeys(new, 0)
            ids += new
        return states

    def _is_busy(self, state: RunState) -> bool:
        if state.status is Status.QUEUED:
            # What follows a semicolon says that no worker may take it.
            is_claimable = state.reason.startswith("a worker") and ";" not in state.reason
            return state.agent in self._agents and is_claimable
        return state.status is Status.RUNNING
