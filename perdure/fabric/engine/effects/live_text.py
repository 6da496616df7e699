"""A reply's text on its way to readers. It is provisional: only the event that ends the call counts."""

import asyncio
import time

from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.hints import TICK
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta

RECAP_SECONDS = 0.5
RECAP_CHARACTERS = 5000
"""All the text so far is sent again this often, for readers who have joined since, or lost a hint.

The pause grows by as much for every so many characters, which bounds the bytes sent each second.
"""


class LiveText:
    """One try of a model call. `take` tells it from the other tries.

    Text that follows a pause is sent at once. A fast model's is sent at each tick, as every hint costs the
    worker and each reader far more than a token does.
    """

    def __init__(self, log: RunLog, step: int, take: str) -> None:
        self.take = take
        self._log = log
        self._step = step
        self._after = log.end
        self._parts: list[str] = []
        self._length = 0
        self._parts_sent = 0
        self._quiet_at = 0.0
        """From when on text counts as following a pause."""
        self._recap_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, text: str) -> None:
        is_first_unsent = self._parts_sent == len(self._parts)
        self._parts.append(text)
        if not is_first_unsent:
            return
        if time.monotonic() >= self._quiet_at:
            self._flush()
        else:
            self._log.store.hints.at_next_tick(self._flush)

    def close(self) -> None:
        """Send what has not been sent. Call this as the try ends, so that nothing of it comes later."""
        if self._recap_timer:
            self._recap_timer.cancel()
        self._is_closed = True
        self._flush()

    def _flush(self) -> None:
        text = "".join(self._parts[self._parts_sent :])
        if not text:
            return
        self._parts_sent = len(self._parts)
        offset = self._length
        self._length += len(text)
        # Less than a tick, so that text which comes gathered waits no more.
        self._quiet_at = time.monotonic() + TICK / 2
        self._send(offset, text)
        if not self._recap_timer and not self._is_closed:
            self._recap_later()

    def _recap_later(self) -> None:
        """On a timer, as a model may be silent for minutes: while it thinks, or writes a call's arguments."""
        pause = RECAP_SECONDS * (1 + self._length / RECAP_CHARACTERS)
        self._recap_timer = asyncio.get_running_loop().call_later(pause, self._recap)

    def _recap(self) -> None:
        if self._log.held:  # otherwise another worker's try has taken this one's place
            self._send(0, self.text[: self._length])  # the rest comes with the next tick
            self._recap_later()

    def _send(self, offset: int, text: str) -> None:
        run = self._log.run
        delta = TextDelta(self._step, self.take, offset, text, self._after)
        self._log.store.hints.emit(Hint(HintKind.TEXT, run.tenant, run.id, run.lineage[0], delta))
