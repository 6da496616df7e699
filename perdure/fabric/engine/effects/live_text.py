"""A reply's text on its way to readers. It is provisional: only the event that ends the call counts."""

import time

from perdure.fabric.log.writer import RunLog
from perdure.kernel.messaging.hints import Hint, HintKind, TextDelta

RECAP_SECONDS = 0.5
RECAP_CHARACTERS = 5000
"""All the text so far is sent again this often, for readers who have joined since, or lost a hint.

The pause grows by as much for every so many characters, which bounds the bytes sent each second.
"""


class LiveText:
    """One try of a model call. `take` tells it from the other tries."""

    def __init__(self, log: RunLog, step: int, take: str) -> None:
        self.take = take
        self._log = log
        self._step = step
        self._after = log.end
        self._parts: list[str] = []
        self._length = 0
        self._recap_at = 0.0

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, text: str) -> None:
        offset = self._length
        self._parts.append(text)
        self._length += len(text)
        now = time.monotonic()
        if now >= self._recap_at:
            text = self.text
            offset = 0
            self._recap_at = now + RECAP_SECONDS * (1 + self._length / RECAP_CHARACTERS)
        run = self._log.run
        delta = TextDelta(self._step, self.take, offset, text, self._after)
        self._log.store.hints.emit(Hint(HintKind.TEXT, run.tenant, run.id, run.lineage[0], delta))
