"""Ctrl-C in a script that is waiting for a run.

A run outlives its process. If Ctrl-C only ended the script, the next worker would carry on with the very
run that the person meant to stop. So:

- The cancel is stored before `KeyboardInterrupt` reaches the script.
- The event loop stands still until then, or the script's own worker could start another call meanwhile.
  That is why another thread stores the cancel, through a connection of its own.

asyncio turns the first Ctrl-C into a cancel of the main task, and raises `KeyboardInterrupt` at the second.
"""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from types import FrameType
from typing import Any, Protocol, TypeVar

from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.core.identity import DEFAULT_TENANT

REASON = "Ctrl-C"
STORE_SECONDS = 5
"""How long Ctrl-C waits for the cancel to be stored: enough to connect, and still prompt."""
EXIT_SECONDS = 1
"""How long Python gets to exit by itself, once a script has ended after a second Ctrl-C."""

_logger = logging.getLogger("perdure")


class _Run(Protocol):
    id: str

    async def cancel(self, reason: str) -> None: ...
    async def wait(self) -> object: ...


T = TypeVar("T")
RunT = TypeVar("RunT", bound=_Run)


class InterruptibleScript:
    """`cancel_afresh` cancels a run by its id, through a connection of its own."""

    def __init__(self, cancel_afresh: Callable[[str], Awaitable[None]]) -> None:
        self._cancel_afresh = cancel_afresh
        self._run_id: str | None = None
        self._storing: threading.Thread | None = None
        self._stored = False
        self._presses = 0
        self._quitting = False
        # A handler that the application has set stays in charge.
        self._owns_signal = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def execute(self, main: Coroutine[Any, Any, T]) -> T:
        try:
            with asyncio.Runner() as runner:
                try:
                    return runner.run(main)
                finally:
                    # Closing the runner cancels every task, the worker's too, so none may wait for the run.
                    self._quitting = True
                    if self._owns_signal:
                        signal.signal(signal.SIGINT, signal.default_int_handler)
        except KeyboardInterrupt:
            self._store_cancel()
            if self._run_id is not None and not self._stored:
                _logger.warning(
                    "The cancel of run %s could not be stored, so a worker may continue it. To stop it: %s",
                    self._run_id,
                    command("cancel", self._run_id, tenant=DEFAULT_TENANT),
                )
            if self._presses > 1:
                threading.Thread(target=_exit_after_script, daemon=True).start()
            raise

    async def follow(self, start: Awaitable[RunT], wait: Callable[[RunT], Awaitable[T]]) -> tuple[RunT, T]:
        """Start a run and wait for it. On Ctrl-C, cancel the run and wait for it to end."""
        self._listen()
        # A start that is cut short may still be stored, and then nobody would know which run to cancel.
        starting = asyncio.create_task(self._started(start))
        try:
            run = await asyncio.shield(starting)
            return run, await wait(run)
        except asyncio.CancelledError:
            if not self._quitting:
                with suppress(PerdureError):  # the script is owed its KeyboardInterrupt
                    await self._end(await starting)
            raise

    def _listen(self) -> None:
        asyncios_handler = signal.getsignal(signal.SIGINT)
        if not (self._owns_signal and callable(asyncios_handler)):
            return
        loop = asyncio.get_running_loop()

        def hear(number: int, frame: FrameType | None) -> None:
            self._presses += 1
            self._store_cancel()
            if self._presses > 1:
                # asyncio raises in whichever task is running, and that task's clean-up may wait for a tool.
                loop.call_soon_threadsafe(self._leave_loop)
            asyncios_handler(number, frame)

        signal.signal(signal.SIGINT, hear)

    def _leave_loop(self) -> None:
        if not self._quitting:
            raise KeyboardInterrupt

    async def _started(self, start: Awaitable[RunT]) -> RunT:
        run = await start
        self._run_id = run.id
        return run

    async def _end(self, run: _Run) -> None:
        self._store_cancel()
        # Again from here, which reaches memory:// too, and tells this worker without waiting for a poll.
        await run.cancel(REASON)
        self._stored = True
        _logger.warning(
            "Cancelling run %s. A `once` tool in flight finishes first. Ctrl-C again quits at once.", run.id
        )
        await run.wait()

    def _store_cancel(self) -> None:
        """Blocks until the cancel is stored, or for `STORE_SECONDS`. Only the first call waits."""
        if self._run_id is None or self._storing:
            return
        store = self._store(self._run_id)
        self._storing = threading.Thread(target=asyncio.run, args=[store], daemon=True)
        self._storing.start()
        self._storing.join(STORE_SECONDS)

    async def _store(self, run_id: str) -> None:
        with suppress(PerdureError):  # `execute` tells the person
            await self._cancel_afresh(run_id)
            self._stored = True


def _exit_after_script() -> None:
    """Python does not exit while a tool's thread is running, and the person has chosen not to wait for it."""
    threading.main_thread().join()
    time.sleep(EXIT_SECONDS)
    try:
        sys.stdout.flush()
    finally:
        os._exit(128 + signal.SIGINT)  # the shell's code for Ctrl-C
