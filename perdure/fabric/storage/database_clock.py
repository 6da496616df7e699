"""The time by which every process goes: the database's.

A time is written by one process and compared by another. If each went by its own clock, one that is ahead
would expire approvals early, and would believe a `reconcile` before `quiet` had passed, and so repeat a call.

Telling the time must cost no query, so `now` goes by the last reading. A store takes one as it opens, and a
worker every few seconds. A decision that cannot be taken back calls `read` itself.
"""

import math
import time
from collections.abc import Callable
from typing import cast

from perdure.kernel.runtime.backend import Clock
from perdure.kernel.runtime.register import Register, Timekeeping

FRESH = 5
"""The seconds for which one reading serves."""

TOLERANCE = 0.1
"""A clock that is within this many seconds of the database's is left alone, so that time does not jitter."""


class DatabaseClock:
    """The database's time. It is the process's own under a `ManualClock`, or without `Timekeeping`."""

    def __init__(self, register: Register, own: Clock) -> None:
        self._register = cast(Timekeeping, register)
        self._own = own
        is_manual = getattr(own, "is_manual", False)
        self.is_shared = getattr(register, "now", None) is not None and not is_manual
        self.now: Callable[[], float] = own.now
        """The time, by the last reading however old. While the process's own clock is right, it is that."""
        self._asked_at = -math.inf
        self._own_lead = 0.0
        """How far the process's own clock was ahead of the monotonic one, at the last reading."""

    async def read(self) -> float:
        """The time, from a fresh reading. Raises `Unavailable`."""
        if self.is_shared and self._is_stale():
            await self._ask()
        return self.now()

    async def read_earliest(self) -> float:
        """The earlier of the two clocks' times, so that one which is far ahead erases nothing too soon."""
        return min(await self.read(), self._own.now())

    def _is_stale(self) -> bool:
        """A reading is also stale once the machine's clock has been set, or the machine has slept."""
        now = time.monotonic()
        return now - self._asked_at > FRESH or abs(self._own.now() - now - self._own_lead) > TOLERANCE

    async def _ask(self) -> None:
        began = time.monotonic()
        told = await self._register.now()
        ended = time.monotonic()
        self._asked_at = began
        self._own_lead = self._own.now() - ended
        # The database told the time at some moment between the question and the reply.
        earliest = told - TOLERANCE
        latest = told + (ended - began) + TOLERANCE
        if earliest <= self.now() <= latest:
            return
        if earliest <= self._own.now() <= latest:
            self.now = self._own.now
        else:
            # On the monotonic clock, which nobody can set. From the reply, so that nothing comes due early.
            self.now = lambda: told + time.monotonic() - ended

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        if self.now != self._own.now:
            when += self._own.now() - self.now()
        return self._own.call_at(when, callback)
