"""How `perdure run` follows its run, until the run ends or needs a person who is not here.

Ctrl-C comes from the receiver's queue. It interrupts only the waiting, and the cancel is then stored by code
that no signal interrupts. SIGTERM leaves the run as it is, for another worker.
"""

import asyncio
import signal
from collections.abc import Collection
from typing import Any

from perdure.fabric.run import Run, RunState
from perdure.fabric.runtime import Runtime
from perdure.fabric.workers.shutdown import SignalReceiver
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import tree
from perdure.serving.cli.request_prompt import RequestPrompt
from perdure.serving.cli.stream_printer import StreamPrinter
from perdure.serving.cli.terminal import err

SHORTEST_POLL = 0.05
"""The first pause, in seconds, between two readings of a paused tree: too short for a person to notice."""
LONGEST_POLL = 1.0
"""The pause doubles up to this while nothing changes, so that a long call costs one reading a second."""


class RunFollower:
    """Prints a run's events, asks the person at the terminal about its requests, and acts on signals."""

    def __init__(
        self,
        rt: Runtime,
        run: Run[Any],
        agents: Collection[str],
        signals: SignalReceiver,
        *,
        live: bool,
        interactive: bool,
    ) -> None:
        """`agents` are those that this process can execute."""
        self._rt = rt
        self._run = run
        self._agents = agents
        self._signals = signals
        self._request_prompt = RequestPrompt(rt) if interactive else None
        self.printer = StreamPrinter(run.id, live, agents)
        self.signal: signal.Signals | None = None
        """The signal that stopped the following, if one did."""

    async def follow(self) -> RunState:
        """Give the run's last state, or that of the run ahead on its thread if that one needs a person."""
        try:
            async with asyncio.TaskGroup() as group:
                printing = group.create_task(self.printer.print_events(self._run.stream()))
                state = await self._until_stopped()
                if not state.status.ended:
                    printing.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return state

    async def _until_stopped(self) -> RunState:
        outcome = await self._signals.interruptible(self._until_end_or_pause())
        if isinstance(outcome, RunState):
            return outcome
        self.signal = outcome
        if outcome is not signal.SIGINT:
            return await self._run.state()
        # A second Ctrl-C waits on the queue until this is stored, so a double tap cannot undo the first.
        await self._run.cancel("Ctrl-C")
        self.printer.end_line()
        err.say("Cancelling. A `once` tool in flight finishes first. Ctrl-C again quits at once.")
        self._signals.die_on_signal()  # from here it is a crash like any other
        return await self._until_idle()

    async def _until_end_or_pause(self) -> RunState:
        while True:
            state = await self._run.wait(ahead=True)
            if state.status.ended:
                return state
            if self._request_prompt and state.requests:
                if await self._ask(self._request_prompt, state):
                    continue
                self._request_prompt = None
            if (state := await self._until_idle()).paused or state.status.ended:
                return state

    async def _ask(self, request_prompt: RequestPrompt, state: RunState) -> bool:
        """Ask about the first open request. Gives False if the person leaves it for later."""
        own = state.id == self._run.id
        async with self.printer.paused(state.requests[:1] if own else ()):
            if not own:
                err.say(f"Run {state.id} is ahead on this thread, and needs a person.")
            return await request_prompt.settle(state.requests[0])

    async def _until_idle(self) -> RunState:
        """Wait until the run ends, or nothing in its tree can move in this process.

        A request does not stop the calls beside it. Leaving now would cut those short, so they get to finish,
        or to open requests of their own.
        """
        read: dict[str, int] = {}
        before = None
        pause = SHORTEST_POLL
        while not (state := await self._run.wait(ahead=True)).status.ended:
            read.setdefault(state.id, 0)
            # The runs are read one by one, and one may wake another meanwhile, so two looks must agree.
            now = await self._unfinished(read)
            if now == before and state in now and not any(map(self._is_busy, now)):
                break
            pause = min(pause * 2, LONGEST_POLL) if now == before else SHORTEST_POLL
            before = now
            await asyncio.sleep(pause)
        return state

    async def _unfinished(self, read: dict[str, int]) -> list[RunState]:
        """The states of the tree's unfinished runs, without detached ones.

        `read` maps each known run to the last event that was searched for children, and is updated here.
        """
        states = []
        ids = list(read)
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
        """Whether the run is executing, or this process is about to claim it."""
        if state.status is Status.QUEUED:
            # What follows a semicolon says that no worker may take it.
            is_claimable = state.reason.startswith("a worker") and ";" not in state.reason
            return state.agent in self._agents and is_claimable
        return state.status is Status.RUNNING
