"""A client's connection to the database, of which each process has its own.

A forked child inherits its parent's sockets and event loop, but not the thread that drives them. So the child
opens its own, and never touches the inherited ones: even closing them would break the parent's. Nor does the
garbage collector close them, as the vanished thread's stack still refers to them.
"""

import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from perdure.client.loop_thread import CLOSED, LoopThread
from perdure.fabric.interactive import check_may_block
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import PerdureError

T = TypeVar("T")

Process = tuple[int, int]

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_count_fork)


def _this_process() -> Process:
    """Neither is enough alone: an ancestor's pid can be reused, and a fork made in C may run no hook."""
    return os.getpid(), _forks


class Connection:
    """Shared by a `Client`, the views that it gives, and their runs. It closes when the last is dropped."""

    def __init__(self, connect: Callable[[], Awaitable[Runtime]]) -> None:
        self._connect = connect
        # There is no lock here, as a fork could copy it while another thread holds it.
        self._threads: dict[Process, LoopThread] = {}
        self._is_closed = False
        weakref.finalize(self, _stop, self._threads).atexit = False

    def _thread(self) -> LoopThread:
        process = _this_process()
        thread = self._threads.get(process) or self._threads.setdefault(process, LoopThread(self._connect))
        # Checked last, so that a `close` either is seen here or finds the thread.
        self.check_usable()
        return thread

    def check_usable(self) -> None:
        if self._is_closed:
            raise PerdureError(CLOSED)
        check_may_block("perdure.Client")

    def submit(self, call: Callable[[Runtime], Awaitable[T]]) -> Future[T]:
        return self._thread().submit(call)

    def call(self, call: Callable[[Runtime], Awaitable[T]]) -> T:
        future = self.submit(call)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, nobody is waiting for it any more

    def iterate(self, begin: Callable[[Runtime], AsyncIterator[T]]) -> Iterator[T]:
        """Read an async iterator, an item at a time. Once that is dropped, its event loop closes it."""

        async def begun(rt: Runtime) -> AsyncIterator[T]:
            return begin(rt)

        return self._items(self.call(begun), _this_process())

    def _items(self, items: AsyncIterator[T], process: Process) -> Iterator[T]:
        while True:
            if process != _this_process():
                raise PerdureError(
                    "This iterator was made before a fork. Ask the run for another, with after=."
                )
            try:
                item = self.call(lambda _: anext(items))
            except StopAsyncIteration:
                return
            yield item

    def close(self) -> None:
        self._is_closed = True
        if thread := _stop(self._threads):
            thread.join()


def _stop(threads: dict[Process, LoopThread]) -> LoopThread | None:
    if thread := threads.get(_this_process()):
        thread.stop()
    return thread
