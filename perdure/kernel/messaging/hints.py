"""Notices that something in the database has changed.

Polling alone would make every reply as slow as the interval between polls. A hint tells a waiting process to
look now. Every waiter polls as well, so a hint that is lost or repeated costs time, never a result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol


class HintKind(StrEnum):
    """What a `Hint` says has happened."""

    WORK = "work"
    """Some run can be claimed."""
    MAIL = "mail"
    """The run has a message."""
    CANCEL = "cancel"
    """The run has a message that cancels it."""
    LOG = "log"
    """The run's log has grown."""
    STATE = "state"
    """The run's status or its requests have changed."""
    TEXT = "text"
    """A model has written more text."""


@dataclass(frozen=True, slots=True)
class TextDelta:
    """Text at `offset` in the reply to model call `step`. Each try of that call has its own `take`.

    The text comes after the run's event number `after`, which may not be committed yet.
    Model calls count from 1. With `step` 0, `take` holds a tool's progress.
    """

    step: int
    take: str
    offset: int
    text: str
    after: int = 0


@dataclass(frozen=True, slots=True)
class Hint:
    """News from one runtime to the others, so that they need not poll. Only `TEXT` has a `delta`."""

    kind: HintKind
    tenant: str = ""
    run_id: str = ""
    root: str = ""
    delta: TextDelta | None = None


class Notifier(Protocol):
    """Carries hints between the runtimes that share a database."""

    def send(self, hint: Hint, sender: str) -> None:
        """Pass a hint to the other runtimes. Never blocks and never raises."""

    def listen(self, listener: str, hear: Callable[[Hint], None]) -> Callable[[], None]:
        """Call `hear` with the hints of every other sender, until the returned function is called."""
