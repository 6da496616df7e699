"""What a run's effects are waiting for: a message, a time, the earlier of the two, or another effect.

A run may be parked for a week, during which a signal comes and a timeout passes. Its body must see the two
in the order in which they happened, however late a worker looks. So waits end one at a time, in the order
of the times of what ends them, and each effect takes its message before the next wait is looked at.
"""

import asyncio
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.storage.subjects import SIGNAL

AT_ONCE = 0.0
"""As the time of a wait: it ends as soon as the driver ends waits at all, and before any other."""


@dataclass(slots=True)
class Wait:
    reason: str
    """What the run is shown to wait for."""
    subject: str | None = None
    until: float | None = None
    after: str | None = None
    """The key of another effect, whose end ends this wait."""
    blocks: bool = False
    """Whether the run shows as blocked meanwhile."""
    on_start: bool = False
    """Whether a worker that starts may have the settings that let the effect go on."""


class _Waiter(NamedTuple):
    key: str
    wait: Wait
    over: asyncio.Future[None]


class WaitQueue:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._waiters: dict[str, _Waiter] = {}
        # These indexes keep the cost of parking apart from the number of waits. Dicts serve as ordered sets.
        self._blocking: dict[str, _Waiter] = {}
        self._on_start: set[str] = set()
        self._by_subject: dict[str, dict[str, _Waiter]] = {}
        self._signals: dict[str, None] = {}
        self._by_effect: dict[str, list[_Waiter]] = {}
        self._may_have_mail: list[str] = []
        self._due: list[tuple[float, int, _Waiter]] = []
        """A heap. An entry whose wait has gone is skipped when it comes up."""
        self._numbers = count()
        self._resuming: str | None = None
        """The effect whose wait has been ended, until its task has gone on."""

    def __bool__(self) -> bool:
        return bool(self._waiters)

    def add(self, key: str, wait: Wait) -> asyncio.Future[None]:
        waiter = _Waiter(key, wait, asyncio.get_running_loop().create_future())
        self._waiters[key] = waiter
        if wait.blocks:
            self._blocking[key] = waiter
        if wait.on_start:
            self._on_start.add(key)
        if wait.after is not None:
            self._by_effect.setdefault(wait.after, []).append(waiter)
        if wait.until is not None:
            self._schedule(wait.until, waiter)
        if wait.subject is not None:
            self._by_subject.setdefault(wait.subject, {})[key] = waiter
            self._may_have_mail.append(wait.subject)
            if wait.subject.startswith(SIGNAL):
                self._signals[wait.subject] = None
        return waiter.over

    def remove(self, key: str) -> None:
        subject = self._waiters.pop(key).wait.subject
        self._blocking.pop(key, None)
        self._on_start.discard(key)
        if subject is not None:
            del self._by_subject[subject][key]
            if self._by_subject[subject]:
                self._may_have_mail.append(subject)  # for the next in line
            else:
                del self._by_subject[subject]
                self._signals.pop(subject, None)
        # Timeouts that never come would pile up. Sweeping when most entries are dead costs little for each.
        if len(self._due) > 100 + 4 * len(self._waiters):
            self._due = [entry for entry in self._due if self._is_waiting(entry[2])]
            heapify(self._due)

    def release(self, key: str) -> bool:
        """The effect with this key has ended. Gives whether anything waited for that."""
        waiters = self._by_effect.pop(key, ())
        for waiter in waiters:
            self._schedule(AT_ONCE, waiter)
        return bool(waiters)

    def next_time(self, now: float) -> float | None:
        """When the next wait ends. Mail that is here is never due later than `now`."""
        if self._resuming or not self._waiters:
            return None
        self._may_have_mail += self._mailbox.take_arrivals()
        while self._may_have_mail:
            subject = self._may_have_mail.pop()
            if subject in self._by_subject and (message := self._mailbox.peek(subject)):
                first = next(iter(self._by_subject[subject].values()))
                self._schedule(min(message.at, now), first)
        while self._due and not self._is_waiting(self._due[0][2]):
            heappop(self._due)
        return self._due[0][0] if self._due else None

    def end_next(self) -> str:
        """End the wait that `next_time` has just named, and give its effect's key."""
        waiter = heappop(self._due)[2]
        waiter.over.set_result(None)
        self._resuming = waiter.key
        return waiter.key

    def resumed(self, key: str) -> None:
        if self._resuming == key:
            self._resuming = None

    # What the run parks with.

    @property
    def blocks(self) -> bool:
        return bool(self._blocking)

    @property
    def on_start(self) -> bool:
        return bool(self._on_start)

    @property
    def signals(self) -> tuple[str, ...]:
        """The subjects of the signals that are waited for."""
        return tuple(self._signals)

    def reason(self) -> str:
        waiters = self._blocking or self._waiters
        others = f" (and {len(waiters) - 1} more)" if len(waiters) > 1 else ""
        return next(iter(waiters.values())).wait.reason + others

    def _schedule(self, when: float, waiter: _Waiter) -> None:
        heappush(self._due, (when, next(self._numbers), waiter))

    def _is_waiting(self, waiter: _Waiter) -> bool:
        return self._waiters.get(waiter.key) is waiter
