"""One runtime on an event loop in a thread of its own, to which any other thread can hand a call."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import PerdureError, Unavailable

T = TypeVar("T")

CLOSED = "This client is closed. Make another with perdure.Client(...)."


class LoopThread:
    """The thread starts, and the runtime opens, at the first call."""

    def __init__(self, connect: Callable[[], Awaitable[Runtime]]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        """Held to hand the loop anything, so that no call arrives after the order to stop."""
        self._is_stopped = False
        self._loop: asyncio.AbstractEventLoop | None = None
        # A daemon, as the process must be able to exit with a client that nobody has closed.
        self._thread = threading.Thread(target=self._run, name="perdure-client", daemon=True)

        # Only the loop's own thread uses these.
        self._stopping = asyncio.Event()
        self._opening: asyncio.Future[Runtime] | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    def submit(self, call: Callable[[Runtime], Awaitable[T]]) -> Future[T]:
        """Begin a call, with the calling thread's context variables. Cancelling the future cancels it."""
        with self._lock:
            if self._is_stopped:
                raise PerdureError(CLOSED)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(self._perform(call), self._loop)

    def stop(self) -> None:
        """Have the calls in flight end, and the runtime close. This does not wait."""
        with self._lock:
            if self._loop and not self._is_stopped:
                self._loop.call_soon_threadsafe(self._stopping.set)
            self._is_stopped = True

    def join(self) -> None:
        if self._loop:
            self._thread.join()

    def _run(self) -> None:
        assert self._loop
        loop = self._loop
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._stopping.wait()
        await asyncio.gather(*[call for call in self._calls if call.cancel()], return_exceptions=True)
        if self._opening:
            self._opening.cancel()  # does nothing if it has opened
            with suppress(PerdureError, asyncio.CancelledError):  # then it never opened
                await (await self._opening).aclose()

    async def _perform(self, call: Callable[[Runtime], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            return await call(await self._runtime())
        except asyncio.CancelledError:
            if self._stopping.is_set():
                raise Unavailable(
                    "The client was closed during this call. A write may or may not have been applied."
                ) from None
            raise
        finally:
            self._calls.remove(task)

    async def _runtime(self) -> Runtime:
        """Calls that come together share one attempt to open it. After a failure, the next tries again."""
        if self._opening is None:
            self._opening = asyncio.ensure_future(self._connect())
            self._opening.add_done_callback(self._forget_failure)
        return await asyncio.shield(self._opening)

    def _forget_failure(self, attempt: asyncio.Future[Runtime]) -> None:
        if attempt.cancelled() or attempt.exception():
            self._opening = None
