"""The wall clock."""

import asyncio
import time
from collections.abc import Callable


class SystemClock:
    def now(self) -> float:
        return time.time()

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        # The event loop has another clock. The extra millisecond keeps a timer from firing before `when`.
        return asyncio.get_running_loop().call_later(when - time.time() + 0.001, callback).cancel
