"""The one receiver of SIGINT (Ctrl-C) and SIGTERM.

By default a signal becomes an exception, or a `task.cancel()`, at whichever line or `await` is current. That
may be the very call that stores a run's cancel, or the gap between two handlers. So here a signal stops
nothing by itself. The handler puts it on a queue, and the program takes it from there as it does any input.

Invariants:

- The handlers are in place when `with SignalReceiver()` has been entered, so the next line may announce that
  the process can be signalled.
- No signal is lost inside the block: one that comes while nobody waits is there for the next wait.
- Only work that is handed to `interruptible` is ever cancelled, and only once, so its clean-up runs whole.
"""

import asyncio
import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from signal import Signals
from typing import Any, Self, TypeVar

T = TypeVar("T")

Drain = Callable[[], Coroutine[Any, Any, None]]


class SignalReceiver:
    """Queues signals inside its `with` block, and then puts the old handlers back.

    Python gives signals only to the main thread, so on any other the queue stays empty. `on_arrival` is
    called in the handler itself, for what cannot wait until the event loop runs again.
    """

    def __init__(
        self,
        signals: Collection[Signals] = (signal.SIGINT, signal.SIGTERM),
        on_arrival: Callable[[], None] | None = None,
    ) -> None:
        self._signals = signals
        self._on_arrival = on_arrival
        self._old_handlers: dict[Signals, Any] = {}
        # Not an asyncio.Queue: a handler can run between any two lines of the loop's own code.
        self._queue: deque[Signals] = deque()
        self._waiters: set[asyncio.Future[None]] = set()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for each in self._signals:
                self._old_handlers[each] = signal.signal(each, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for each, handler in self._old_handlers.items():
            signal.signal(each, handler)

    def _receive(self, number: int, _: object) -> None:
        self._queue.append(Signals(number))
        for waiter in list(self._waiters):
            waiter.get_loop().call_soon_threadsafe(_wake, waiter)
        if self._on_arrival:
            self._on_arrival()

    def take(self) -> Signals | None:
        """Remove the oldest signal from the queue, if there is one."""
        return self._queue.popleft() if self._queue else None

    async def wait(self, task: asyncio.Task[Any] | None = None) -> None:
        """Return once a signal is queued, or `task` is done. Neither the queue nor the task is changed."""
        waiter = asyncio.get_running_loop().create_future()
        # Registered before the queue is looked at, so that a signal in between still wakes it.
        self._waiters.add(waiter)
        if task:
            task.add_done_callback(lambda _: _wake(waiter))
        try:
            if not self._queue:
                await waiter
        finally:
            self._waiters.remove(waiter)

    async def interruptible(self, work: Coroutine[Any, Any, T]) -> T | Signals:
        """Give the work's result or, if a signal comes, cancel the work and give the signal.

        Work does not begin if a signal is already queued. Work that is cancelled gets to clean up.
        """
        if queued := self.take():
            work.close()
            return queued
        task = asyncio.create_task(work)
        try:
            while not (task.done() or self._queue):
                await self.wait(task)
        finally:
            if task.cancel():
                await asyncio.wait([task])
        if task.cancelled() and (received := self.take()):
            return received
        result = task.result()
        return self.take() or result

    async def drain_on_signal(self, drain: Drain) -> None:
        """Wait for a signal, and then drain. A second signal cuts the draining short."""
        while not self.take():
            await self.wait()
        await self.interruptible(drain())

    def die_on_signal(self) -> None:
        """From now until the process ends, a signal kills it, even if a tool blocks the event loop.

        A signal that is already queued does so at once.
        """
        for each in self._old_handlers:
            signal.signal(each, signal.SIG_DFL)
        self._old_handlers.clear()
        if queued := self.take():
            signal.raise_signal(queued)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def until_told_to_stop(drain: Drain) -> None:
    """`SignalReceiver.drain_on_signal`, for a caller that has no receiver of its own."""
    with SignalReceiver() as signals:
        await signals.drain_on_signal(drain)
