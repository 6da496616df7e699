"""How far a stream's reader has got in one run, and what makes their text agree with the log.

Stored events are the truth. Live text comes as hints, which may be lost, may come early, or may be of a try
of the model call that then fails. So each reader's `Place` counts the text that they have been shown. When
the reply is stored they get the rest of it, after a `text.reset` if what they have is void.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from perdure.fabric.log.events import RUN_ENDINGS, ModelCompleted, ModelInterrupted, ModelRetrying
from perdure.fabric.log.live import About, Answer
from perdure.fabric.storage.store import Data
from perdure.fabric.views.partial_output import PartialOutput
from perdure.fabric.views.running_calls import RunningCalls
from perdure.kernel.core.content import Text
from perdure.kernel.messaging.events import Event
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.messaging.hints import TextDelta

PlaceFields = tuple[int, int, str, int] | tuple[int, int, str, int, str]
"""The last is the speaker, if there is one."""

_LONGEST_NAME = 200

_UNKNOWN_TAKE = "?"
"""No try of a model call has this take, so the reader's text is reset before they get more."""

_REPORTED = "!"
"""In place of a take, as no model writes during a call: the reader has the next event's `progress`."""


@dataclass
class Place:
    """How far a reader has got in one run."""

    seq: int = 0
    step: int = 1
    """The model call whose text comes next."""
    take: str = ""
    shown: int = 0
    """How many characters of that take the reader has."""
    speaker: str = ""
    """The agent to which the conversation has been handed."""
    agent: str = ""
    """The run's own agent, once the stream has looked that up. No cursor holds it."""

    def __post_init__(self) -> None:
        self.calls = RunningCalls(self.seq)
        self._partial = _partial_output(self.take)

    @classmethod
    def parse(cls, fields: Sequence[Any]) -> Self:
        """From a cursor, which anybody can write. Raises `ValueError`, `TypeError` or `OverflowError`."""
        seq, step, take, shown, speaker = fields if len(fields) == 5 else (*fields, "")
        place = cls(int(seq), int(step), str(take), int(shown), str(speaker)[:_LONGEST_NAME])
        if not (0 <= place.seq < 2**31 and 0 <= place.step < 2**31):
            raise ValueError("An event's number must fit the database's integers.")
        return place

    def fields(self) -> PlaceFields:
        if self.speaker:
            return self.seq, self.step, self.take, self.shown, self.speaker
        return self.seq, self.step, self.take, self.shown

    def saved(self) -> PlaceFields:
        """Its fields for a checkpoint. They stay the same while more text of one model call comes."""
        fields = (self.seq, self.step, _UNKNOWN_TAKE, 1) if self.shown else (self.seq, self.step, "", 0)
        return (*fields, self.speaker) if self.speaker else fields

    def live(self, delta: TextDelta) -> Iterator[tuple[Kind, Data]]:
        """What to show of this live text: nothing if the reader has it, or has missed the text before it."""
        if delta.step != self.step:
            return
        if delta.take != self.take and delta.offset == 0:
            yield from self._reset()
            self.take = delta.take
            self.speaker = About.of(delta.take).speaker
            self._partial = _partial_output(delta.take)
        if delta.take == self.take and delta.offset <= self.shown:
            yield from self._show(delta.text[self.shown - delta.offset :])
            if self._partial:
                yield from self._outputs(self._partial.add(delta.offset, delta.text))

    def before(self, event: Event) -> Iterator[tuple[Kind, Data]]:
        """What makes the reader's text agree with this event. Live text may have been lost, or wrong."""
        if event.kind is Kind.MODEL_COMPLETED:
            reply = cast(ModelCompleted, event.data)
            text = "".join(each.text for each in reply["blocks"] if isinstance(each, Text))
            self.speaker = reply.get("speaker", "")
            yield from self._complete(reply.get("take"), text)
        elif event.kind is Kind.MODEL_INTERRUPTED:
            interrupted = cast(ModelInterrupted, event.data)
            if "take" in interrupted:
                self.speaker = About.of(interrupted["take"]).speaker
            yield from self._complete(interrupted.get("take"), interrupted["text"])
        elif event.kind is Kind.MODEL_RETRYING:
            take = cast(ModelRetrying, event.data)["take"]
            self.speaker = About.of(take).speaker
            if take == self.take:
                yield from self._reset()
        elif event.kind in RUN_ENDINGS:
            yield from self._reset()
        elif "progress" in event.data and self.take != _REPORTED and (report := self.calls.last(event)):
            self.take = _REPORTED
            yield Kind.TOOL_PROGRESS, report

    def _complete(self, take: str | None, text: str) -> Iterator[tuple[Kind, Data]]:
        if take != self.take:
            yield from self._reset()
            self.take = take or ""
        yield from self._show(text[self.shown :])
        if self._partial:
            yield from self._outputs(self._partial.finish(text))

    def after(self, event: Event) -> None:
        """Move past this event."""
        self.seq = event.seq
        self.calls.after(event)
        if event.kind is Kind.TOOL_COMPLETED:
            self.speaker = event.data.get("speaker", self.speaker)
        if self.take == _REPORTED:
            self.take = ""
        if event.kind in (Kind.MODEL_COMPLETED, Kind.MODEL_INTERRUPTED):
            self.take = ""
            self.shown = 0
            self._partial = None
            if event.kind is Kind.MODEL_COMPLETED:
                self.step = cast(ModelCompleted, event.data)["step"] + 1

    def _show(self, text: str) -> Iterator[tuple[Kind, Data]]:
        if text:
            self.shown += len(text)
            yield Kind.TEXT_DELTA, {"step": self.step, "text": text}

    def _outputs(self, outputs: Iterator[Any]) -> Iterator[tuple[Kind, Data]]:
        for output in outputs:
            yield Kind.OUTPUT_PARTIAL, {"step": self.step, "output": output}

    def _reset(self) -> Iterator[tuple[Kind, Data]]:
        shown = self.shown
        self.take = ""
        self.shown = 0
        self._partial = None
        if shown:
            yield Kind.TEXT_RESET, {"step": self.step}


def _partial_output(take: str) -> PartialOutput | None:
    answer = About.of(take).answer
    return PartialOutput(wrapped=answer == Answer.WRAPPED) if answer else None
