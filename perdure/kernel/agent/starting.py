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
    """The keywords with which a run is started. All are optional.

    Attributes:
        id: The run's id. The same one again gives the same run, so a start is safe to retry.
        thread: The conversation to continue. A thread's runs go one at a time.
        caller: On whose behalf it goes. For a start from your own code, the owner by default.
        metadata: Your own labels. Tools and policies can read them, and `rt.runs` can filter by them.
        busy: What to do if the thread has an unfinished run. By default, "queue".
        priority: A run with a higher one goes to a worker sooner. By default, 0.
        delay: How long to wait before it joins the queue.
        budget: What the run and its children may spend.
        supervision: How often it is resumed if it fails.
    """

    id: str | None
    thread: str | None
    caller: Caller | None
    metadata: Mapping[str, Any] | None
    busy: Busy | str
    priority: int
    delay: Duration | None
    budget: Budget | None
    supervision: Supervision | None
