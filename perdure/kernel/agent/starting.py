"""The options with which a run is started, from outside or as a child."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, TypedDict

from perdure.kernel.agent.bounds import Budget, Supervision
from perdure.kernel.core.identity import Caller
from perdure.kernel.core.options import Duration


class Busy(StrEnum):
    """What a start does when the thread has an unfinished run."""

    QUEUE = "queue"
    REJECT = "reject"
    INTERRUPT = "interrupt"
    """Cancel that run, and any that queue behind it."""
    STEER = "steer"
    """Show that run the input before its next model call."""


class StartOptions(TypedDict, total=False):
    id: str | None
    thread: str | None
    caller: Caller | None
    metadata: Mapping[str, Any] | None
    busy: Busy | str
    priority: int
    delay: Duration | None
    budget: Budget | None
    supervision: Supervision | None
