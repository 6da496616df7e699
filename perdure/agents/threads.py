"""Runs a sync tool in a thread, and counts the threads of `once` tools.

A thread cannot be cancelled, so it can outlive the worker that started it and take effect later. While it
runs, that worker must stay visible to the others, or they would believe `reconcile` and repeat the call.
"""

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from perdure.kernel.core.errors import NotExecuted


class OnceThreads:
    """The threads in which one worker's `once` tools are running."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._closed = False

    def run(self, work: Callable[[], Any]) -> Any:
        with self._changed:
            if self._closed:
                raise NotExecuted("The worker stopped before the call began.")
            self._running += 1
        try:
            return work()
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def close(self) -> bool:
        """Let no more begin. Gives whether any is still running."""
        with self._changed:
            self._closed = True
            return self._running > 0

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)


ONCE_THREADS: ContextVar[OnceThreads | None] = ContextVar("perdure_once_threads", default=None)
"""The engine sets this in the task of a `once` call."""


async def run_in_thread(work: Callable[[], Any]) -> Any:
    import anyio.to_thread

    if threads := ONCE_THREADS.get():
        work = partial(threads.run, work)
    # The worker's concurrency is the bound. A second queue here would eat into tools' timeouts.
    unbounded = anyio.CapacityLimiter(math.inf)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=unbounded)
