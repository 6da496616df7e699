"""The time by which schedules, and all other records of the register, come due.

Every worker acts on every tenant's records, and writes when each is next due. If each went by its own clock,
one that is a month ahead would put them all off for a month.
"""

import math
import time
from collections.abc import Callable
from typing import cast

from perdure.kernel.runtime.backend import Clock
from perdure.kernel.runtime.register import Register, Timekeeping

FRESH = 5
"""The seconds for which one reading serves, so that telling the time seldom costs a query."""


class DatabaseClock:
    """The database's time. It is the process's own under a `ManualClock`, or without `Timekeeping`."""

    def __init__(self, register: Register, own: Clock) -> None:
        self._register = cast(Timekeeping, register)
        self._own = own
        is_manual = getattr(own, "is_manual", False)
        self.is_shared = getattr(register, "now", None) is not None and not is_manual
        # Between readings the time is counted on the monotonic clock, which nobody can set.
        self._offset = 0.0
        self._asked_at = -math.inf

    async def read(self) -> float:
        """The time, from a fresh reading. Raises `Unavailable`."""
        began = time.monotonic()
        if self.is_shared and began - self._asked_at > FRESH:
            # Counted from the reply, so a slow one makes nothing come due early.
            self._offset = await self._register.now() - time.monotonic()
            self._asked_at = began
        return self.now()

    def now(self) -> float:
        """The time, from the last reading however old. There must have been one."""
        return time.monotonic() + self._offset if self.is_shared else self._own.now()

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._own.call_at(self._own.now() + when - self.now(), callback)
