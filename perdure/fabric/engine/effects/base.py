"""What every effect is, and the one gate through which each must pass to touch the outside.

A cancel or the loss of the lease can come at any `await`. If each effect checked for them itself, every new
`await` would reopen the race. So an effect never acts on its own. Its `prepare` may wait for anything, but
changes nothing outside. It then *returns* what it wants done, and `perform` takes that through the gate:

- An `Action` is a call to the outside. The gate records its intent, commits, and calls it only if that
  commit proves that no cancel has come and that the lease holds. Nothing is awaited in between.
- A `Write` is a change to other runs, such as the start of a child. It is part of a commit, which the
  backend refuses if a cancel has come or the lease is lost.

Neither passes while the run's agent or tenant is paused.

To add a kind of effect, follow `publish.py`:

1. Give its events a type in `log/events.py` and a kind in the kernel. List those that end it in `RESULTS`.
2. Subclass `BaseEffect` in this folder. Write no check for a cancel.
3. Add a method to `workflow_context.py` and the kernel's `Context`, which makes its key and asks for it.

An action is made again after a crash, so make it idempotent with `log.derive_id`. For a call that must not
be, or that needs a client of some service, a tool is the better home: `tool.py` has all that this takes.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from perdure.agents.slots import Slot
from perdure.fabric.engine.body_loop import Future
from perdure.fabric.engine.in_flight import ASKED, RUNNING, UNINTERRUPTIBLE, WANTED, Phase
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.engine.wait_queue import AT_ONCE, Wait
from perdure.fabric.log.changes import Changes, PendingEvent
from perdure.fabric.log.effect_progress import EffectProgress
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.log.pipeline import LeaseLost
from perdure.fabric.storage.store import Data
from perdure.kernel.runtime.commit import Outcome, Verdict

HALF_THE_SHORTEST_LEASE = 0.05
"""In seconds. The setting `lease` is at least 0.1."""

PAUSE_READS = 3
"""How often the gate asks anew what is paused, if the answer has aged while it waited for something else.
Without a limit, a very slow database would let no effect start.
"""


class Abandoned(Exception):
    """The body no longer wants this effect, and the effect has reached a point where it can stop."""


@dataclass(slots=True)
class Action:
    """A call to the outside. `act` gives the effect's last event, or None to prepare again."""

    act: Callable[[], Awaitable[PendingEvent | None]]
    record_intent: Callable[[], bool] | None = None
    """Logs that the call is about to be made. If what `prepare` found is out of date, it gives False."""
    not_started: Callable[[], PendingEvent | None] | None = None
    """Called in place of `act` if the gate closes after the intent has been recorded."""
    needs_barrier: bool = True
    """Only `read` tools and model calls, which change nothing outside, start without waiting for a commit."""
    uninterruptible: bool = False
    slot: Slot | None = None
    """The thread or connection that `prepare` has waited for. The gate releases it, whatever happens."""


@dataclass(slots=True)
class Write:
    """A change to other runs. `then` gives the effect's last event, or None to prepare again."""

    changes: Changes
    then: Callable[[Verdict], Awaitable[PendingEvent | None]]
    """The verdict is `Outcome.MAIL` if the gate did not let the changes through."""
    may_be_refused: bool = False
    """Whether the backend has other reasons to refuse them, such as a budget or an id that is in use."""


Next = Action | Write | PendingEvent | None
"""What an effect has prepared: something for the gate, its last event, or None to be asked again."""


class BaseEffect(ABC):
    """A recorded step. The body asks for it on its own event loop, and it is performed on the real one.

    It may be stopped and performed again on another worker, so it starts from its `progress` in the log.
    """

    future: Future[Any]
    """What the body awaits."""
    expected_errors: tuple[type[Exception], ...] = ()
    """Those that go to `on_error`. Any other fails the run."""

    def __init__(self, scope: RunScope, key: str) -> None:
        self.scope = scope
        self.log = scope.log
        self.key = key
        self.phase: Phase = ASKED

    # What a kind of effect gives.

    @abstractmethod
    async def prepare(self) -> Next:
        """Work out the next thing to do. This may wait, and may be called again if the gate was closed."""

    @abstractmethod
    def value(self, event: DecodedEvent) -> Any:
        """What the body gets for the effect's last event, live or on replay. It may raise."""

    def on_error(self, error: Any) -> PendingEvent | None:
        """The effect's last event for one of `expected_errors`, or None to prepare again."""
        raise error

    def interrupt(self) -> None:  # noqa: B027
        """The result is no longer wanted."""

    def on_close(self) -> None:  # noqa: B027
        """The log is about to say that the body has given the effect up, so no worker will go on with it."""

    @property
    def needs_recovery(self) -> bool:
        """Whether an earlier worker left an attempt in doubt, which is settled even if nobody wants it."""
        return False

    def __str__(self) -> str:
        return self.key

    # The gate.

    async def perform(self) -> PendingEvent:
        while True:
            try:
                step = await self.prepare()
                if isinstance(step, Action):
                    step = await self._act(step)
                elif isinstance(step, Write):
                    step = await self._write(step)
            except self.expected_errors as error:
                step = self.on_error(error)
            if step is not None:
                return step

    async def _act(self, action: Action) -> PendingEvent | None:
        """One call from intent to outcome. This is what keeps a `once` tool from running twice, or late."""
        try:
            if await self._gate_is_open():
                if action.record_intent and not action.record_intent():
                    return None
                if action.uninterruptible:
                    self._refuse_interruption()
                if action.needs_barrier and not await self._barrier():
                    return action.not_started() if action.not_started else None
                return await action.act()
        finally:
            if action.slot:
                action.slot.release()
        await self._wait_for_turn()
        return None

    async def _write(self, write: Write) -> PendingEvent | None:
        if not await self._gate_is_open():
            await write.then(Verdict(Outcome.MAIL))
            await self._wait_for_turn()
            return None
        self._refuse_interruption()  # or the body could give it up between the commit and its verdict
        verdict = await self.log.commit_unless_cancelled(write.changes, alone=write.may_be_refused)
        self.yield_to_cancel()
        return await write.then(verdict)

    async def _gate_is_open(self) -> bool:
        """Judged by all that this worker has been told, without asking the database for more."""
        policy_check = self.scope.services.policy_check
        if policy_check.is_stale:
            await policy_check.renew()  # the worker drains a run whose policies it lacks
        if self.log.mailbox.stale:
            await self.log.mailbox.sync()
        if not self.scope.pause.is_ruled_out and await self._is_paused():
            self.scope.pause.stopped.add(self.key)
            self.scope.in_flight.draining = True  # the driver parks the run once nothing is in flight
        return self.phase in WANTED and not self.scope.gate_closed

    async def _is_paused(self) -> bool:
        pause = self.scope.pause
        for _ in range(PAUSE_READS):
            if pause.is_known:
                break
            await pause.find_out()
            await self.log.mailbox.sync()
        return pause.target is not None

    async def _barrier(self) -> bool:
        """Commit the intent. Gives whether the call may begin."""
        log = self.log
        mailbox = log.mailbox
        is_conditional = False  # a plain commit is cheaper, and is enough while no mail comes
        pause = self.scope.pause
        pause_reads = 0
        while True:
            began = time.monotonic()
            seen = mailbox.seen
            try:
                verdict = await (log.commit_unless_cancelled() if is_conditional else log.commit())
            except LeaseLost:
                return False
            # The verdict has the run's mail counter. If that has moved, one of the messages may be a cancel.
            # Fetching them is not enough, as a client that ends the run by force takes its message away.
            proves_no_cancel = verdict.ok and (is_conditional or verdict.mail <= seen)
            if not proves_no_cancel or mailbox.cancel_is_on_its_way:
                is_conditional = True
                proves_no_cancel = False
                await mailbox.sync()
            if mailbox.has_cancel or self.phase not in WANTED:
                return False
            if not pause.is_ruled_out:
                if not pause.is_known and pause_reads < PAUSE_READS:
                    pause_reads += 1
                    await pause.find_out()
                    continue  # nothing may be awaited between the commit and the call
                if pause.target:
                    return False
            if proves_no_cancel and self._lease_is_certain(began):
                return True

    def _lease_is_certain(self, since: float) -> bool:
        """A commit proves that the lease held when it was applied, not that it holds now.

        If this process has been suspended since, another worker may have put the call in doubt, and a
        person may have had it run again. So the heartbeat must vouch for the whole interval, unless that
        is shorter than any lease.
        """
        return self.scope.lease_unbroken_since(since) or time.monotonic() - since < HALF_THE_SHORTEST_LEASE

    async def _wait_for_turn(self) -> None:
        """The driver ends no wait while the gate is closed, so this lasts until it opens, if it does."""
        await self._suspend(Wait("its turn", until=AT_ONCE))

    def _refuse_interruption(self) -> None:
        if self.phase is RUNNING:
            self.scope.in_flight.move(self, UNINTERRUPTIBLE)

    # What a kind of effect may use.

    def yield_to_cancel(self) -> None:
        """Become interruptible again, as nothing is under way outside. Raises `Abandoned` if unwanted."""
        self.scope.in_flight.allow_interruption(self)
        if self.phase not in WANTED or not self.log.held:
            raise Abandoned

    @property
    def progress(self) -> EffectProgress:
        return self.log.progress.effects.get(self.key) or EffectProgress(self.key)

    def now(self) -> float:
        return self.log.store.clock.now()

    async def wait(self, wait: Wait, *, take: bool = True) -> Data | None:
        """The next message on the wait's subject, or None once its time has come. The run may park meanwhile.

        Without `take`, the message stays unread.
        """
        while True:
            await self._suspend(wait)
            message = self.log.mailbox.peek(wait.subject)
            deadline = wait.until if wait.until is not None and wait.until <= self.now() else None
            if wait.subject and message and (deadline is None or message.at <= deadline):
                return self.log.take(wait.subject) if take else message.data
            if deadline is not None:
                return None

    async def wait_for(self, key: str, reason: str) -> None:
        """Wait until the effect with that key has a result or is closed. The run may park meanwhile."""
        while key in self.scope.in_flight.effects:
            await self._suspend(Wait(reason, after=key))

    async def _suspend(self, wait: Wait) -> None:
        if self.phase not in WANTED:
            raise Abandoned
        await self.scope.in_flight.suspend(self, wait)
