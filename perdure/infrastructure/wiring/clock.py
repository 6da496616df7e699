"""The wall clock."""

import asyncio
import time
from collections.abc import Callable


class SystemClock:
    def now(self) -> float:
        return time.time()

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        # The event loop's clock is another one, and may ring a little early by this one.
        return asyncio.get_running_loop().call_later(when - time.time() + 0.001, callback).cancel
