"""Ctrl-C in a script that is waiting for a run.

A run outlives its process. If Ctrl-C only ended the script, the next worker would carry on with the very
run that the person meant to stop. So:

- The cancel is stored before `KeyboardInterrupt` reaches the script.
- The event loop stands still until then, or the script's own worker could start another call meanwhile.
  That is why another thread stores the cancel, through a connection of its own.
- A start, and the storing of a cancel, are never cut short by the first Ctrl-C. It waits on the receiver's
  queue until `follow` takes it.
- The second Ctrl-C raises `KeyboardInterrupt` at once, wherever the script is.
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
from typing import Any, Protocol, TypeVar

from perdure.fabric.interactive import is_interactive, without_running_loop
from perdure.fabric.workers.shutdown import SignalReceiver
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


class _Interrupted(Exception):
    """Unwinds the script once its run has been cancelled."""


class InterruptibleScript:
    """Runs a script's coroutine on an event loop of its own, and cancels the script's run at Ctrl-C.

    `cancel_afresh` cancels a run by its id, through a connection of its own.
    """

    def __init__(self, cancel_afresh: Callable[[str], Awaitable[None]]) -> None:
        self._cancel_afresh = cancel_afresh
        self._run_id: str | None = None
        self._storing: threading.Thread | None = None
        self._stored = False
        self._presses = 0
        self._following = False
        self._loop: asyncio.AbstractEventLoop | None = None
        """The script's loop, until it begins to close."""
        # A handler that the application has set stays in charge.
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        # A notebook's does not: it needs the notebook's event loop, which stands still meanwhile.
        takes_over = is_default or is_interactive()
        self._signals = SignalReceiver([signal.SIGINT] if takes_over else [], self._on_ctrl_c)

    def execute(self, main: Coroutine[Any, Any, T]) -> T:
        """Give the result of `main`, which calls `follow`, or raise `KeyboardInterrupt`."""
        try:
            with suppress(_Interrupted), without_running_loop(), asyncio.Runner() as runner, self._signals:
                self._loop = runner.get_loop()
                try:
                    result = runner.run(self._run_main(main))
                finally:
                    self._loop = None
            if self._presses:
                raise KeyboardInterrupt
            return result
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

    async def _run_main(self, main: Coroutine[Any, Any, T]) -> T:
        """Outside `follow`, as while it connects, the script has no run to cancel and is simply stopped."""
        script = asyncio.create_task(main)
        await self._signals.wait(script)
        if not self._following:
            script.cancel()
        try:
            return await script
        except (asyncio.CancelledError, PerdureError):
            if self._presses:  # the script is owed its KeyboardInterrupt
                raise _Interrupted from None
            raise

    async def follow(
        self, start: Awaitable[RunT], wait: Callable[[RunT], Coroutine[Any, Any, T]]
    ) -> tuple[RunT, T]:
        """Start a run and wait for it. On Ctrl-C, cancel the run and wait for it to end."""
        self._following = True
        # A start that is cut short may still be stored, and then nobody would know which run to cancel.
        run = await start
        self._run_id = run.id
        waiting = asyncio.create_task(wait(run))
        try:
            await self._signals.wait(waiting)
        finally:
            waiting.cancel()
        if self._signals.take():
            await self._end(run)
            raise _Interrupted
        self._following = False
        return run, waiting.result()

    def _on_ctrl_c(self) -> None:
        """Runs in the signal handler, so it works even while a tool blocks the event loop."""
        self._presses += 1
        self._store_cancel()
        if self._presses > 1:
            # This raises in whichever task is running, and that task's clean-up may wait for a tool.
            # So the loop is also left from a callback.
            if self._loop:
                self._loop.call_soon_threadsafe(self._leave_loop)
            raise KeyboardInterrupt

    def _leave_loop(self) -> None:
        if self._loop:
            raise KeyboardInterrupt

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
