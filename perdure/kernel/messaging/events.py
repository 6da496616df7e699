"""What a run reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class EventKind(StrEnum):
    """What an event of a run's log or stream tells of. Each member equals its string, as "run.started"."""

    RUN_STARTED = "run.started"
    RUN_OPENED = "run.opened"
    RUN_RECOVERED = "run.recovered"
    RUN_ISOLATED = "run.isolated"
    RUN_BLOCKED = "run.blocked"
    RUN_RESUMED = "run.resumed"
    RUN_RETRYING = "run.retrying"
    RUN_RESTARTED = "run.restarted"
    RUN_REWOUND = "run.rewound"
    RUN_STEERED = "run.steered"
    RUN_CANCELLING = "run.cancelling"
    RUN_ENDING = "run.ending"
    RUN_COMPLETED = "run.completed"
    RUN_FAILED = "run.failed"
    RUN_CANCELLED = "run.cancelled"
    MODEL_COMPLETED = "model.completed"
    MODEL_RETRYING = "model.retrying"
    MODEL_INTERRUPTED = "model.interrupted"
    OUTPUT_REJECTED = "output.rejected"
    TOOL_STARTED = "tool.started"
    TOOL_RETRYING = "tool.retrying"
    TOOL_COMPLETED = "tool.completed"
    TOOL_FAILED = "tool.failed"
    REQUEST_OPENED = "request.opened"
    REQUEST_ANNOUNCED = "request.announced"
    REQUEST_CLOSED = "request.closed"
    TIMER_STARTED = "timer.started"
    TIMER_FIRED = "timer.fired"
    TIMER_CANCELLED = "timer.cancelled"
    CHILD_STARTED = "child.started"
    CHILD_RESUMING = "child.resuming"
    CHILD_ACKNOWLEDGED = "child.acknowledged"
    CHILD_MESSAGING = "child.messaging"
    CHILD_SIGNALLED = "child.signalled"
    CHILD_CANCELLING = "child.cancelling"
    CHILD_COMPLETED = "child.completed"
    CHILD_FAILED = "child.failed"
    SIGNAL_AWAITED = "signal.awaited"
    SIGNAL_SKIPPED = "signal.skipped"
    SIGNAL_RECEIVED = "signal.received"
    QUESTION_ANSWERED = "question.answered"
    WAIT_EXPIRED = "wait.expired"
    WAIT_CANCELLED = "wait.cancelled"
    TOPIC_PUBLISHING = "topic.publishing"
    TOPIC_PUBLISHED = "topic.published"
    VALUE_RECORDED = "value.recorded"
    VALUE_COMPUTED = "value.computed"
    BUDGET_WARNED = "budget.warned"
    CONTEXT_INJECTED = "context.injected"
    CONTEXT_SUMMARIZED = "context.summarized"
    MESSAGE_COPIED = "message.copied"
    TEXT_DELTA = "text.delta"
    TEXT_RESET = "text.reset"
    TOOL_PROGRESS = "tool.progress"
    OUTPUT_PARTIAL = "output.partial"


@dataclass(frozen=True, slots=True)
class Event:
    """One entry of a run's log. `seq` counts from 1, without gaps."""

    run_id: str
    seq: int
    kind: EventKind
    at: datetime
    data: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class StreamEvent:
    """An event or a piece of live text. Pass `cursor` to `Run.stream` to go on after it."""

    cursor: str
    run_id: str
    kind: EventKind
    data: Mapping[str, Any]
    agent: str = ""
    """The agent or workflow of the run `run_id`, or the agent to which its conversation has been handed."""
