"""How far a stream's reader has got in one run, and what makes their text agree with the log.

Stored events are the truth. Live text comes as hints, which may be lost, may come early, or may be of a try
of the model call that then fails. So each reader's `Place` counts the text that they have been shown. When
the reply is stored they get the rest of it, after a `text.reset` if what they have is void.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from perdure.fabric.log.events import RUN_ENDINGS, ModelCompleted, ModelInterrupted, ModelRetrying
from perdure.fabric.storage.store import Data
from perdure.kernel.core.content import Text
from perdure.kernel.messaging.events import Event
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.hints import TextDelta

PlaceFields = tuple[int, int, str, int]

_UNKNOWN_TAKE = "?"
"""No try of a model call has this take, so the reader's text is reset before they get more."""


@dataclass
class Place:
    """How far a reader has got in one run."""

    seq: int = 0
    step: int = 1
    """The model call whose text comes next."""
    take: str = ""
    shown: int = 0
    """How many characters of that take the reader has."""

    @classmethod
    def parse(cls, fields: Sequence[Any]) -> Self:
        """From a cursor, which anybody can write. Raises `ValueError`, `TypeError` or `OverflowError`."""
        seq, step, take, shown = fields
        place = cls(int(seq), int(step), str(take), int(shown))
        if not (0 <= place.seq < 2**31 and 0 <= place.step < 2**31):
            raise ValueError("An event's number must fit the database's integers.")
        return place

    def fields(self) -> PlaceFields:
        return self.seq, self.step, self.take, self.shown

    def saved(self) -> PlaceFields:
        """Its fields for a checkpoint. They stay the same while more text of one model call comes."""
        return (self.seq, self.step, _UNKNOWN_TAKE, 1) if self.shown else (self.seq, self.step, "", 0)

    def live(self, delta: TextDelta) -> Iterator[tuple[Kind, Data]]:
        """What to show of this live text: nothing if the reader has it, or has missed the text before it."""
        if delta.step != self.step:
            return
        if delta.take != self.take and delta.offset == 0:
            yield from self._reset()
            self.take = delta.take
        if delta.take == self.take and delta.offset <= self.shown:
            yield from self._show(delta.text[self.shown - delta.offset :])

    def before(self, event: Event) -> Iterator[tuple[Kind, Data]]:
        """What makes the reader's text agree with this event. Live text may have been lost, or wrong."""
        if event.kind is Kind.MODEL_COMPLETED:
            reply = cast(ModelCompleted, event.data)
            text = "".join(each.text for each in reply["blocks"] if isinstance(each, Text))
            yield from self._complete(reply.get("take"), text)
        elif event.kind is Kind.MODEL_INTERRUPTED:
            interrupted = cast(ModelInterrupted, event.data)
            yield from self._complete(interrupted.get("take"), interrupted["text"])
        elif event.kind is Kind.MODEL_RETRYING:
            if cast(ModelRetrying, event.data)["take"] == self.take:
                yield from self._reset()
        elif event.kind in RUN_ENDINGS:
            yield from self._reset()

    def _complete(self, take: str | None, text: str) -> Iterator[tuple[Kind, Data]]:
        if take != self.take:
            yield from self._reset()
            self.take = take or ""
        yield from self._show(text[self.shown :])

    def after(self, event: Event) -> None:
        """Move past this event."""
        self.seq = event.seq
        if event.kind in (Kind.MODEL_COMPLETED, Kind.MODEL_INTERRUPTED):
            self.take = ""
            self.shown = 0
            if event.kind is Kind.MODEL_COMPLETED:
                self.step = cast(ModelCompleted, event.data)["step"] + 1

    def _show(self, text: str) -> Iterator[tuple[Kind, Data]]:
        if text:
            self.shown += len(text)
            yield Kind.TEXT_DELTA, {"step": self.step, "text": text}

    def _reset(self) -> Iterator[tuple[Kind, Data]]:
        shown = self.shown
        self.take = ""
        self.shown = 0
        if shown:
            yield Kind.TEXT_RESET, {"step": self.step}
