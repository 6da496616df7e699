"""How far one unfinished effect has got, as its events say.

An effect can be stopped at any moment and performed again on another worker. Nothing in memory survives
that, so whatever the effect must not do twice or forget is read from here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure.fabric.log import events
from perdure.fabric.log.events import DoubtState, EventType, Fields, RequestClosed, RequestOpened
from perdure.fabric.storage.store import Data
from perdure.kernel.runtime.records import RequestKind

AttemptId = tuple[str, int, int]


class ModelFailures(NamedTuple):
    """The failed tries of one model call. `code` and `message` are those of the last."""

    since: float
    code: str
    message: str
    in_a_row: int
    """How many of the latest have that code."""
    in_a_row_since: float


def with_failure(before: ModelFailures | None, code: str, message: str, at: float) -> ModelFailures:
    if before and before.code == code:
        return before._replace(message=message, in_a_row=before.in_a_row + 1)
    return ModelFailures(before.since if before else at, code, message, 1, at)


@dataclass(slots=True)
class EffectProgress:
    key: str
    closed: bool = False
    """The body stopped waiting for the effect, and the log says so."""
    will_retry: bool = False
    """The effect failed, the run died of that, and a resume is to try the effect again."""
    failures: int = 0
    until: float | None = None
    """When its timer ends, or its pause before the next attempt."""
    capped_until: float | None = None
    """The end of the period whose spending cap it last met."""

    # A model call.
    model_failures: ModelFailures | None = None
    held: events.TimerStarted | None = None
    """The last time since its last try that it was held back."""

    # A call of a tool or a child.
    tool: str = ""
    call_id: str = ""
    arguments: Data | None = None
    as_asked: Data | None = None
    """Its arguments before validation and edits. Only the worker that performs it has them."""
    idempotency_key: str = ""
    """That of the earlier call which it tries again, if there is one."""
    settles: tuple[str, ...] = ()
    """The unconfirmed calls that it has settled."""

    # The last attempt of a tool.
    attempt: int = 0
    epoch: int = 0
    """That of the lease under which the attempt began."""
    running: str | None = None
    """The `effect=` of the attempt, while its outcome is not known."""
    worker: str | None = ""
    """Who made the attempt. None if nobody can see whether its process is alive, and empty if unrecorded."""
    intent_after: int = 0
    """An event before the attempt's intent, if this worker made the attempt."""
    doubt: DoubtState = field(default_factory=DoubtState)
    pending: events.PendingCall | None = None
    """What the tool has left for its next round."""

    # Requests.
    request: RequestOpened | None = None
    """The one that is open."""
    requests: int = 0
    announced: bool = False
    asked: RequestOpened | None = None
    """The last request for approval, open or not."""
    approvals: tuple[RequestClosed, ...] = ()
    """Those given for the arguments as they now are."""
    edited: bool = False

    # A child.
    child: str = ""
    resuming: str = ""
    """The stopped child that it is about to resume, and so may have resumed."""
    heard: tuple[str, ...] = ()
    """The notes of stopped children whose calls its child was handed."""

    @property
    def attempt_id(self) -> AttemptId:
        # Two workers can give the same number to an attempt, but only one of them commits it.
        return self.key, self.attempt, self.epoch

    @property
    def is_under_way(self) -> bool:
        """Whether another system has taken the attempt on, so that its outcome can be asked for."""
        return self.pending is not None and self.pending["under_way"]

    def _end_rounds(self) -> None:
        """The attempt has had its last round. Another would begin from nothing."""
        if self.is_under_way:
            self.pending = None

    def _tool_started(self, data: events.ToolStarted) -> None:
        self._end_rounds()
        self.pending = data.get("pending", self.pending)
        self.tool = data["tool"]
        self.call_id = data.get("call_id", self.call_id)
        self.arguments = data["arguments"]
        self.attempt = data["attempt"]
        self.epoch = data["epoch"]
        self.running = data["effect"]
        self.worker = data.get("worker", "")
        self.until = None
        self.will_retry = False
        if self.doubt:
            self.doubt = {}

    def _tool_retrying(self, data: events.ToolRetrying) -> None:
        self._end_rounds()
        self.running = None
        self.until = data.get("until")
        if self.until is not None:
            self.failures += 1
        self.settles += tuple(data.get("settles", ()))
        self.idempotency_key = data.get("idempotency_key", self.idempotency_key)
        self.arguments = data.get("arguments", self.arguments)

    def _model_retrying(self, data: events.ModelRetrying) -> None:
        self.until = data["until"]
        self.failures += 1
        self.held = None
        failed_at = data.get("failed_at", data["until"])  # format 1 did not record it
        self.model_failures = with_failure(self.model_failures, data["code"], data["message"], failed_at)

    def _timer_started(self, data: events.TimerStarted) -> None:
        if "doubt" in data:
            self.doubt = data["doubt"]
            self._end_rounds()
        elif "pending" in data:
            self.pending = data["pending"]
        elif self.pending and "begun" in data:
            self.pending = {**self.pending, "begun": data["begun"]}
        elif "held_since" in data:
            self.held = data
        elif "limit" in data:
            self.capped_until = data["until"]
        else:
            self.until = data["until"]

    def _signal_awaited(self, data: events.SignalAwaited) -> None:
        self.until = data["until"]

    def _child_started(self, data: events.ChildStarted) -> None:
        self.tool = data["tool"]
        self.child = data["child"]
        self.heard = tuple(data.get("heard", self.heard))
        self.resuming = ""
        self.will_retry = False

    def _child_resuming(self, data: events.ChildResuming) -> None:
        self.tool = data["tool"]
        self.resuming = data["child"]

    def _request_opened(self, data: RequestOpened) -> None:
        self.request = data
        self.requests += 1
        self.announced = False
        self.will_retry = False
        if data["kind"] == RequestKind.APPROVAL:
            self.tool = data["tool"] or ""
            self.arguments = data["arguments"]
            self.asked = data
            self.running = None  # format 1 went on past a failure that is now put in doubt on loading
        elif data["kind"] == RequestKind.DOUBT and "about" not in data:
            self.doubt = {**self.doubt, "ended_at": data.get("ended_at")}
            self._end_rounds()
        elif "pending" in data:
            self.pending = data["pending"]

    def _request_announced(self, data: events.RequestAnnounced) -> None:
        self.announced = True

    def _request_closed(self, data: RequestClosed) -> None:
        self.request = None
        if self.pending and "answer" in data:
            self.pending = {**self.pending, "answer": data["answer"]}
        if data["outcome"] != "approved" or "invalid" in data:
            return
        if "arguments" in data:
            self.approvals = (data,)  # the others were given for other arguments
            self.arguments = data["arguments"]
            self.edited = True
        else:
            self.approvals += (data,)


Fold = Callable[[Any, Any], None]


def on(type: EventType[Fields], fold: Callable[[Any, Fields], None]) -> tuple[str, Fold]:
    """One row of a table of folds. mypy checks that the method takes that event's fields."""
    return type.kind, fold


EFFECT_FOLDS = dict(
    [
        on(events.TOOL_STARTED, EffectProgress._tool_started),
        on(events.TOOL_RETRYING, EffectProgress._tool_retrying),
        on(events.MODEL_RETRYING, EffectProgress._model_retrying),
        on(events.TIMER_STARTED, EffectProgress._timer_started),
        on(events.SIGNAL_AWAITED, EffectProgress._signal_awaited),
        on(events.CHILD_STARTED, EffectProgress._child_started),
        on(events.CHILD_RESUMING, EffectProgress._child_resuming),
        on(events.REQUEST_OPENED, EffectProgress._request_opened),
        on(events.REQUEST_ANNOUNCED, EffectProgress._request_announced),
        on(events.REQUEST_CLOSED, EffectProgress._request_closed),
    ]
)
