"""Work that Ctrl-C or SIGTERM stops in good order."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Listener:
    """Inside the block, a signal stops the work in hand or, if it comes too late for that, the next."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._heard: signal.Signals | None = None
        self._task: asyncio.Task[Any] | None = None

    def __enter__(self) -> Self:
        self._previous = {each: signal.signal(each, self._hear) for each in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for each, handler in self._previous.items():
            signal.signal(each, handler)

    async def unless_signalled(self, work: Coroutine[Any, Any, T]) -> T | signal.Signals:
        """The work's result, or the signal that came before it, once the work has cleaned up after itself."""
        self._task = task = asyncio.create_task(work)
        self._stop()
        try:
            return await task
        except asyncio.CancelledError:
            heard, self._heard = self._heard, None
            if heard is None:
                raise
            return heard

    def _hear(self, number: int, _: object) -> None:
        if self._heard is not signal.SIGTERM:
            self._heard = signal.Signals(number)
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        # Once only, so that another signal does not cut the cleaning up short.
        if self._heard and self._task:
            self._task.cancel()
            self._task = None


async def unless_signalled(work: Coroutine[Any, Any, T]) -> T | signal.Signals:
    with Listener() as listener:
        return await listener.unless_signalled(work)
