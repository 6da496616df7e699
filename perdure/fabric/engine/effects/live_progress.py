"""A tool's progress on its way to readers.

A tool may report from any thread, and without bound. So a report only replaces the one before it, and the
event loop sends whichever is newest, at its own pace.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from perdure.fabric.log import live
from perdure.fabric.log.events import Report
from perdure.fabric.log.writer import RunLog
from perdure.kernel.messaging.hints import Hint, HintKind

PAUSE = 0.1
"""The least seconds between two reports of one call."""

RECAP_SECONDS = 1.0
"""The newest report is sent again this often, for readers who have joined since, or lost a hint."""

MAX_TEXT = 400
"""The characters of a report that readers get. However JSON escapes them, they fit in one broadcast."""

MAX_SEARCHED = 10_000
"""The characters that are searched for secrets. They are far more, so that the cut leaves no half of one."""


class LiveProgress:
    """The reports of one attempt. Only those between `open` and `close` are sent."""

    def __init__(self, log: RunLog, redact: Callable[[str], str]) -> None:
        self._log = log
        self._redact = redact
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started = 0
        self._given: tuple[str, float | None] | None = None
        self._cleaned: tuple[object, Report] | None = None
        self._is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._next_at = 0.0

    def open(self, started: int) -> None:
        """`started` is the number of the attempt's `tool.started`."""
        self._started = started
        self._loop = asyncio.get_running_loop()

    def close(self) -> Report | None:
        """Gives the last report. A thread that goes on after this is not heard."""
        self._loop = None
        if self._timer:
            self._timer.cancel()
        return self._newest()

    def report(self, text: str, fraction: float | None) -> None:
        """The only method for other threads."""
        if not (loop := self._loop):
            return
        self._given = text, fraction
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._send_at, self._next_at)

    def _send_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self._loop:
            self._timer = self._loop.call_at(when, self._send)

    def _send(self) -> None:
        assert self._loop
        now = self._loop.time()
        self._next_at = now + PAUSE
        self._is_due = False  # before the report is read, so that a newer one is not overlooked
        if self._log.held and (report := self._newest()):
            run = self._log.run
            delta = live.as_delta(report, self._started)
            self._log.store.hints.emit(Hint(HintKind.TEXT, run.tenant, run.id, run.lineage[0], delta))
            self._send_at(now + RECAP_SECONDS)

    def _newest(self) -> Report | None:
        if not (given := self._given):
            return None
        if not self._cleaned or self._cleaned[0] is not given:
            text, fraction = given
            self._cleaned = (
                given,
                Report(text=self._redact(text[:MAX_SEARCHED])[:MAX_TEXT], fraction=fraction),
            )
        return self._cleaned[1]
