"""Runs a sync tool in a thread, and counts the threads of `once` tools.

A thread cannot be cancelled, so it can outlive the worker that started it and take effect later. While it
runs, that worker must stay visible to the others, or they would believe `reconcile` and repeat the call.
For the same reason a thread keeps its slot in the worker's pool until it has really ended.
"""

import asyncio
import math
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from perdure.agents.slots import Slot
from perdure.kernel.core.errors import NotExecuted

TOOL_THREADS = 200
"""The default size of the pool. Each thread reserves 8 MiB for its stack, so these fit a small container."""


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
        """Let no more begin. Gives whether any is still running, and makes Python's exit wait for those."""
        with self._changed:
            self._closed = True
            outlived = self._running > 0
        if outlived:
            # anyio's threads may be daemons, which Python's exit would stop halfway through a side effect.
            threading.Thread(target=self.join, name="perdure-once-tools", daemon=False).start()
        return outlived

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)


ONCE_THREADS: ContextVar[OnceThreads | None] = ContextVar("perdure_once_threads", default=None)
"""The engine sets this in the task of a `once` call."""

THREAD_SLOT: ContextVar[Slot | None] = ContextVar("perdure_thread_slot", default=None)
"""The engine sets this in the task of a call that may need a thread."""


async def run_in_thread(work: Callable[[], Any]) -> Any:
    if "django.db" in sys.modules:
        work = partial(_as_django_request, work)
    if threads := ONCE_THREADS.get():
        work = partial(threads.run, work)
    slot = THREAD_SLOT.get()
    if slot is None:
        return await _in_thread(work)
    await slot.hold()
    thread: Future[None] = Future()
    try:
        return await _in_thread(partial(_run_unless_cancelled, thread, work))
    finally:
        if thread.done() or thread.cancel():
            slot.release()
        else:
            thread.add_done_callback(partial(_release_from_thread, asyncio.get_running_loop(), slot))


def _as_django_request(work: Callable[[], Any]) -> Any:
    """Django keeps a connection for each thread, and drops a broken or old one only around a request."""
    _close_old_connections()
    try:
        return work()
    finally:
        _close_old_connections()


def _close_old_connections() -> None:
    # Django may have no settings. And no error here may hide the result of a tool that has taken effect.
    with suppress(Exception):
        sys.modules["django.db"].close_old_connections()


def _run_unless_cancelled(thread: Future[None], work: Callable[[], Any]) -> Any:
    if not thread.set_running_or_notify_cancel():
        return None
    try:
        return work()
    finally:
        thread.set_result(None)


def _release_from_thread(loop: asyncio.AbstractEventLoop, slot: Slot, thread: Future[None]) -> None:
    with suppress(RuntimeError):  # the loop has closed, and the pool has gone with it
        loop.call_soon_threadsafe(slot.release)


async def _in_thread(work: Callable[[], Any]) -> Any:
    import anyio.to_thread

    # The slots are the bound. anyio's own limit is shared with the application, and knows no tenants.
    unbounded = anyio.CapacityLimiter(math.inf)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=unbounded)
