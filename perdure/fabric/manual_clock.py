"""Time that passes only when a test says so."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime

from perdure.kernel.core.options import Duration, seconds


class ManualClock:
    """A clock for `perdure.connect(clock=...)`. Leases and tools' timeouts still go by real time."""

    is_manual = True
    """A clock that says this is not corrected by the database's."""

    def __init__(self, start: datetime | None = None) -> None:
        self._now = start.timestamp() if start else float(int(time.time()))
        self._alarms: dict[object, tuple[float, Callable[[], None]]] = {}

    def now(self) -> float:
        """The time in seconds since the epoch. It stands still until you advance it."""
        return self._now

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Call back once the clock has reached `when`. Gives a function that cancels this."""
        if when <= self._now:
            return asyncio.get_running_loop().call_soon(callback).cancel
        key = object()
        self._alarms[key] = when, callback

        def cancel() -> None:
            self._alarms.pop(key, None)

        return cancel

    async def advance(self, duration: Duration) -> None:
        """Jump forward. Timers that are due then fire in order."""
        self._now += seconds(duration, "The duration")
        for key, (when, callback) in sorted(self._alarms.items(), key=lambda alarm: alarm[1][0]):
            if when <= self._now and key in self._alarms:
                del self._alarms[key]
                callback()
        await asyncio.sleep(0)
