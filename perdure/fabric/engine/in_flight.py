"""The effects that a body has asked for and has not been given a result of, each in one `Phase`.

Three parties act on an effect at once: the body, which may stop waiting for it; the driver, which may have
to stop it; and the effect's own task. What each may do depends on the phase alone, and a phase changes
only through `InFlight.move`, which checks the table below.

The phase that matters most is `UNINTERRUPTIBLE`. Cancelling the task of a `once` tool would leave nobody
knowing whether it took effect. So such an effect is never stopped: a cancel waits for it, and if the body
stops waiting, it is only marked `GIVEN_UP`, and its outcome is still recorded.
"""

from enum import StrEnum
from typing import Any, Protocol

from perdure.fabric.engine.body_loop import Future
from perdure.fabric.engine.wait_queue import Wait, WaitQueue
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.events import DecodedEvent
from perdure.fabric.log.mailbox import Mailbox


class Phase(StrEnum):
    ASKED = "asked"
    """The body has asked for the effect, which has no task yet."""
    RUNNING = "running"
    WAITING = "waiting"
    """The effect waits for a message or a time. With no effect in any busier phase, the run parks."""
    UNINTERRUPTIBLE = "uninterruptible"
    GIVEN_UP = "given up"
    """Uninterruptible, and the body no longer waits for the result."""
    STOPPED = "stopped"
    """The task is cancelled or over. The log still has the effect as open, for a later replay to take up."""
    CLOSED = "closed"
    """Stopped, and recorded as no longer wanted."""
    ANSWERED = "answered"
    """The effect's result has been handed to the body."""


ASKED = Phase.ASKED
RUNNING = Phase.RUNNING
WAITING = Phase.WAITING
UNINTERRUPTIBLE = Phase.UNINTERRUPTIBLE
GIVEN_UP = Phase.GIVEN_UP
STOPPED = Phase.STOPPED
CLOSED = Phase.CLOSED
ANSWERED = Phase.ANSWERED

LEGAL_MOVES: dict[Phase, frozenset[Phase]] = {
    # On replay the result comes from the log. A call that a dead worker left in doubt starts uninterruptible.
    ASKED: frozenset({RUNNING, UNINTERRUPTIBLE, STOPPED, ANSWERED}),
    RUNNING: frozenset({WAITING, UNINTERRUPTIBLE, STOPPED, ANSWERED}),
    WAITING: frozenset({RUNNING, STOPPED}),
    # These two are stopped only once their task is over, or with the whole worker.
    UNINTERRUPTIBLE: frozenset({RUNNING, WAITING, GIVEN_UP, STOPPED, ANSWERED}),
    GIVEN_UP: frozenset({STOPPED, ANSWERED}),
    STOPPED: frozenset({CLOSED}),
    CLOSED: frozenset(),
    ANSWERED: frozenset(),
}

WANTED = frozenset({ASKED, RUNNING, WAITING, UNINTERRUPTIBLE})
"""The phases in which the body waits for the result, and can get it from this worker."""

STOPPABLE = WANTED - {UNINTERRUPTIBLE}

OVER = frozenset({STOPPED, CLOSED})
"""The driver has stopped the effect, so whatever its task still does is void."""


class OpenEffect(Protocol):
    """An effect as the driver and the replay see it. `BaseEffect` explains each member."""

    key: str
    phase: Phase
    future: Future[Any]

    @property
    def needs_recovery(self) -> bool: ...

    async def perform(self) -> PendingEvent: ...

    def value(self, event: DecodedEvent) -> Any: ...

    def interrupt(self) -> None: ...

    def on_close(self) -> None: ...


class InFlight:
    def __init__(self, mailbox: Mailbox) -> None:
        self._wake = mailbox.wake
        self.effects: dict[str, OpenEffect] = {}
        """By key, in the order in which the body asked for them."""
        self.in_phase: dict[Phase, dict[str, OpenEffect]] = {phase: {} for phase in LEGAL_MOVES}
        self.waits = WaitQueue(mailbox)
        self.children_taken_up: dict[str, str] = {}
        """By key, the unfinished child that a call goes on with. No two calls share one."""
        self.draining = False
        """The worker is giving the run back, so nothing new may start."""

    def add(self, effect: OpenEffect) -> None:
        self.effects[effect.key] = effect
        self.in_phase[ASKED][effect.key] = effect

    def move(self, effect: OpenEffect, phase: Phase) -> None:
        key = effect.key
        if phase not in LEGAL_MOVES[effect.phase]:
            raise AssertionError(f"The effect {key} cannot go from {effect.phase} to {phase}.")
        del self.in_phase[effect.phase][key]
        if effect.phase is WAITING:
            self.waits.remove(key)
        elif phase is STOPPED:
            self.waits.resumed(key)
        effect.phase = phase
        if LEGAL_MOVES[phase]:
            self.in_phase[phase][key] = effect
            return
        del self.effects[key]
        self.children_taken_up.pop(key, None)
        if self.waits.release(key):
            self._wake.set()

    @property
    def uninterruptible(self) -> list[OpenEffect]:
        return [*self.in_phase[UNINTERRUPTIBLE].values(), *self.in_phase[GIVEN_UP].values()]

    @property
    def has_uninterruptible(self) -> bool:
        return bool(self.in_phase[UNINTERRUPTIBLE] or self.in_phase[GIVEN_UP])

    @property
    def is_busy(self) -> bool:
        """Whether some effect's task has work to do, so that the run cannot park."""
        in_phase = self.in_phase
        return bool(in_phase[RUNNING] or in_phase[UNINTERRUPTIBLE] or in_phase[GIVEN_UP])

    async def suspend(self, effect: OpenEffect, wait: Wait) -> None:
        """Called by the effect's task. Returns once the driver has ended the wait."""
        self.move(effect, WAITING)
        over = self.waits.add(effect.key, wait)
        self._wake.set()
        try:
            await over
        finally:
            self.waits.resumed(effect.key)
            self._wake.set()

    def end_next_wait(self) -> None:
        self.move(self.effects[self.waits.end_next()], RUNNING)

    def allow_interruption(self, effect: OpenEffect) -> None:
        """A cancel that has been waiting for the effect can now go ahead."""
        if effect.phase is UNINTERRUPTIBLE:
            self.move(effect, RUNNING)
            self._wake.set()
