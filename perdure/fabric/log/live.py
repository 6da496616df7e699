"""What a worker tells a stream's readers beside live text, so that they need none of the run's code.

It travels in a `TextDelta`'s `take`, which is encrypted like the text, and which no notifier joins or cuts.
"""

import json
from enum import StrEnum
from typing import NamedTuple

from perdure.fabric.log.events import Report
from perdure.kernel.messaging.hints import TextDelta


class Answer(StrEnum):
    """The form in which a model is asked to answer."""

    TEXT = ""
    OBJECT = "object"
    WRAPPED = "wrapped"
    """As `{"value": ...}`."""


class About(NamedTuple):
    """What a model call's take says of its text."""

    speaker: str
    """Empty for the run's own agent."""
    answer: str

    def take(self, attempt: str) -> str:
        """`attempt` tells this try of the call from the others."""
        return f"{attempt}/{self.speaker}/{self.answer}/" if self.speaker or self.answer else attempt

    @classmethod
    def of(cls, take: str) -> "About":
        _, speaker, answer, *_ = f"{take}//".split("/")
        return cls(speaker, answer)


def as_delta(report: Report, started: int) -> TextDelta:
    """A tool's progress. `started` is the number of its attempt's `tool.started`."""
    return TextDelta(0, json.dumps(report, ensure_ascii=False), 0, " ", started)


def report_in(delta: TextDelta) -> Report:
    report: Report = json.loads(delta.take)
    return report
