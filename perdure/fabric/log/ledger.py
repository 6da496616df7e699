"""What a run's events add up to. Stored events and new ones go through the same fold."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from perdure.fabric.log.fingerprints import Generated
from perdure.fabric.log.store import Data, rebuilt
from perdure.fabric.log.unconfirmed import CARRIED, UnconfirmedCall, UnconfirmedCalls
from perdure.fabric.log.wording import describe_call
from perdure.kernel.core.content import ToolUse
from perdure.kernel.core.usage import Usage
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import RequestKind
from perdure.kernel.tools.tool import Effect

RESULTS = frozenset(
    {
        *(
            Kind.MODEL_COMPLETED,
            Kind.OUTPUT_REJECTED,
            Kind.TOOL_COMPLETED,
            Kind.TOOL_FAILED,
            Kind.TIMER_FIRED,
        ),
        *(Kind.CHILD_ACKNOWLEDGED, Kind.CHILD_SIGNALLED, Kind.CHILD_CANCELLING, Kind.CHILD_COMPLETED),
        *(Kind.CHILD_FAILED, Kind.SIGNAL_RECEIVED, Kind.QUESTION_ANSWERED, Kind.WAIT_EXPIRED),
        Kind.TOPIC_PUBLISHED,
        Kind.VALUE_COMPUTED,
    }
)
"""The events that end an effect and are handed to the body, unless they are marked `closed`."""

_CHILD_ENDINGS = (Kind.CHILD_COMPLETED, Kind.CHILD_FAILED)

AttemptId = tuple[str, int, int]

LATE_RESULT = "late result"
"""Who has settled a doubt, if it was the worker that made the attempt."""


class Risk(StrEnum):
    """What the failure of a `once` call shows about its effect."""

    NONE = "none"
    """The tool did not begin, or said that nothing happened."""
    CORRECTION = "correction"
    """The tool objected to the arguments."""
    POSSIBLE = "possible"


def may_have_happened(failure: Data) -> bool:
    if "risk" in failure:
        return bool(failure["risk"] != Risk.NONE)
    # It is a person's or `reconcile`'s word that the call failed, or else an error that format 1 stored.
    return bool(failure["type"] != "NotExecuted" and failure.get("by", LATE_RESULT) == LATE_RESULT)


@dataclass(slots=True)
class Fact:
    """A decoded event."""

    kind: str
    at: float
    data: Data


def call_key(step: int, index: int) -> str:
    return f"call:{step}.{index}"


def is_call_key(key: str) -> bool:
    return key.startswith("call:")


@dataclass(slots=True)
class Trail:
    """How far an effect without a result has got."""

    key: str
    tool: str = ""
    call_id: str = ""
    arguments: Data | None = None
    attempt: int = 0
    epoch: int = 0
    """That of the lease under which the attempt began."""
    running: str | None = None
    """The `effect=` of an attempt whose outcome is not known."""
    worker: str | None = ""
    """Who made that attempt. None if nobody can see whether its process is alive, and empty if unrecorded."""
    doubt: Data = field(default_factory=dict)
    """What is known of that attempt's end."""
    as_asked: Data | None = None
    """Its arguments before validation and edits. Only the worker that performs it has them."""
    intent_after: int = 0
    """An event before that attempt's intent, if this worker made the attempt."""
    idempotency_key: str = ""
    """That of the earlier call which it tries again, if there is one."""
    settles: tuple[str, ...] = ()
    """The unconfirmed calls that it has settled."""
    heard: tuple[str, ...] = ()
    """The notes of stopped children whose calls its child was handed."""
    failures: int = 0
    until: float | None = None
    """When its timer ends, or its pause before the next attempt."""
    capped_until: float | None = None
    """The end of the period whose spending cap it last met."""
    request: Data | None = None
    """Its open request."""
    requests: int = 0
    announced: bool = False
    asked: Data | None = None
    """Its last request for approval, open or not."""
    approvals: tuple[Data, ...] = ()
    """Those given for its arguments as they now are."""
    edited: bool = False
    child: str = ""
    """The run that it has started."""
    resuming: str = ""
    """The failed child that it is about to resume, and so may have resumed."""
    voided: bool = False
    """It failed, the run died of that, and it is to be tried again."""
    closed: bool = False
    """The body stopped waiting for it, and the log says so."""

    @property
    def attempt_id(self) -> AttemptId:
        # Two workers can give the same number to an attempt, but only one of them commits it.
        return self.key, self.attempt, self.epoch


class Passed:
    """The calls that have passed the gate. Each keeps its place, however often it is judged."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}
        self._counts: dict[str, int] = {}

    def before(self, tool: str, key: str | None) -> tuple[int, int]:
        """How many came before this call: of its tool, and of all."""
        return self._places.get(key or "") or (self._counts.get(tool, 0), len(self._places))

    def add(self, tool: str, key: str) -> None:
        if key not in self._places:
            self._places[key] = self.before(tool, None)
            self._counts[tool] = self._counts.get(tool, 0) + 1


class Ledger:
    def __init__(self) -> None:
        self.start: Data = {}
        self.started_at = 0.0
        self.trails: dict[str, Trail] = {}
        self.replay: deque[Fact] = deque()
        """The stored results that the body has yet to be handed, in order."""
        self.rejected: set[str] = set()
        self.marks: dict[str, Any] = {}
        """Recorded values, such as clock readings."""
        self.notes: dict[int, list[Fact]] = {}
        """What the model is told before each step, besides its calls' results."""
        self.children: set[str] = set()
        """The attached children whose outcomes are not in the log."""
        self.speaker: str | None = None
        """The agent that has the conversation, once this run has an event that says so."""
        self.child_calls: dict[str, list[str]] = {}
        """The fingerprints of the call that started each attached child, until that child completes."""
        self.unfinished_calls: dict[str, str] = {}
        """By fingerprint, the children that failed or were given up, which an equal call takes up again."""
        self.given_up: set[str] = set()
        """Those of them whose outcome is not in the log."""
        self.unheard: dict[str, str] = {}
        """The attached children, running or stopped, that have not said what they did. Each has its tool."""
        self.unconfirmed = UnconfirmedCalls()
        self.completed_once: deque[Trail | UnconfirmedCall] = deque(maxlen=CARRIED)
        """In a child, its own and its children's `once` calls, of which its parent is told if it fails."""
        self.generated = Generated()
        self.usages: list[Data] = []
        self._child_usages: dict[str, Data] = {}
        """A child that is resumed reports its total again."""
        self.passed = Passed()
        self.context: Data | None = None
        """Its injected context."""
        self.summary: Data | None = None
        self.route: Data | None = None
        self.begun = False
        self.warned = False
        self.restarts = 0
        self.restart_at = 0.0
        """The end of the pause before the last restart by supervision."""
        self.cancel: Data | None = None
        self.steps = 0
        self.forgiven = 0
        """The last step before the last resume."""
        self.crashes = 0
        """Workers that died with this run since it last got anywhere."""
        self.blocked = ""
        self.just_resumed = False
        self._facts: Sequence[Fact] = ()

    def load(self, facts: Sequence[Fact]) -> None:
        retried = _retried(facts)
        self.start, self.started_at, self._facts = facts[0].data, facts[0].at, facts
        self.begun = facts[0].kind == Kind.RUN_RESTARTED
        self.just_resumed = facts[-1].kind == Kind.RUN_RESUMED
        for index, fact in enumerate(facts):
            if index in retried:
                self._void(fact.data)
            elif self.fold(fact.kind, fact.data):
                self.replay.append(fact)

    def _void(self, failure: Data) -> None:
        """The run died of this failure and has been resumed, so the effect is open again."""
        key = failure["key"]
        before = self.trails.get(key) or Trail(key)
        trail = Trail(key, attempt=failure.get("attempt", 0), child=failure.get("child", ""), voided=True)
        trail.idempotency_key = before.idempotency_key
        # Generated defaults stay as they were. Under ctx.step, mended code may give other arguments.
        if before.attempt and not key.startswith("tool:step:"):
            trail.arguments = before.arguments
        if before.running == Effect.ONCE and "unconfirmed" not in failure and may_have_happened(failure):
            # Format 1 noted no unconfirmed calls, so the attempt itself is put in doubt.
            trail.tool = before.tool
            trail.arguments = before.arguments
            trail.running = before.running
            trail.epoch = before.epoch
            trail.doubt = {"cause": f"It raised {failure['type']} ({failure['message']})"}
        self.trails[key] = trail
        self.unconfirmed.fold(failure)

    def describe(self, key: str) -> str:
        """A stored effect, for a message."""
        for fact in self._facts:
            if fact.data.get("key") == key:
                if fact.data.get("tool") and "arguments" in fact.data:
                    return describe_call(fact.data["tool"], fact.data["arguments"])
                if "call" in fact.data:
                    return str(fact.data["call"])
        return key

    def usage(self) -> Usage:
        usages = [self.start.get("usage", {}), *self.usages, *self._child_usages.values()]
        return sum((rebuilt(Usage, each) for each in usages), Usage())

    def forget_facts(self) -> None:
        self._facts = ()

    def fold(self, kind: str, data: Data) -> bool:
        """Take in one event. Gives whether the body is to be handed it."""
        key = data.get("key")
        if key is None:
            return self._fold_run(kind, data)
        self.blocked, self.begun = "", True
        if kind in _CHILD_ENDINGS and "child" in data:
            self._fold_child_ending(kind, data)
        elif "confirms" in data:
            self.completed_once.append(data["confirms"])
        elif kind == Kind.TOOL_COMPLETED and (done := self.trails.get(key)) and done.running == Effect.ONCE:
            self.unconfirmed.effects += 1
            if "parent" in self.start and "unconfirmed" not in data:
                self.completed_once.append(done)
        if "unconfirmed" in data or "settles" in data:
            self.unconfirmed.fold(data)
        if kind in RESULTS and not data.get("closed"):
            self._fold_result(key, kind, data)
            return True
        trail = self.trails.get(key) or self.trails.setdefault(key, Trail(key))
        trail.closed = data.get("closed", False)
        if trail.closed:
            trail.failures = 0
            trail.running = trail.running if trail.request else None
        else:
            self._fold_trail(trail, kind, data)
        return False

    def _fold_child_ending(self, kind: str, data: Data) -> None:
        child = data["child"]
        self.children.discard(child)
        if not data.get("closed"):
            self.unheard.pop(child, None)
        self.completed_once.extend(data.get("completed", ()))
        self.forget_unfinished(child)
        if kind == Kind.CHILD_COMPLETED or data.get("final"):
            self.child_calls.pop(child, None)
            return
        for fingerprint in self.child_calls.get(child, ()):
            self.unfinished_calls[fingerprint] = child
        if data.get("closed"):
            self.given_up.add(child)

    def unfinished_child(self, fingerprints: Sequence[str], taken: Mapping[str, str]) -> str | None:
        """The child that a call with these fingerprints goes on with, unless another call has `taken` it."""
        found = (self.unfinished_calls.get(each) for each in fingerprints)
        return next((child for child in found if child and child not in taken.values()), None)

    def forget_unfinished(self, child: str) -> None:
        self.given_up.discard(child)
        for fingerprint in self.child_calls.get(child, ()):
            if self.unfinished_calls.get(fingerprint) == child:
                del self.unfinished_calls[fingerprint]

    def _fold_child_start(self, trail: Trail, data: Data) -> None:
        child = data["child"]
        trail.tool = data["tool"]
        trail.child = child
        trail.voided = False
        if data.get("detached"):
            return
        self.children.discard(data.get("replaces", child))
        self.children.add(child)
        self.unheard.pop(data.get("replaces", child), None)
        self.unheard[child] = data["tool"]
        trail.heard = tuple(data.get("heard", ()))
        self.forget_unfinished(data.get("replaces", child))
        if "fingerprints" in data:
            self.child_calls[child] = data["fingerprints"]
        # A child that goes on answers for its own calls again.
        for id in self.unconfirmed.of_child(child):
            self.unconfirmed.settle(id)
            trail.settles += (id,)

    def _fold_run(self, kind: str, data: Data) -> bool:
        match kind:
            case Kind.RUN_STARTED | Kind.RUN_RESTARTED:
                self.generated.receive(data.get("input"))
                self.unconfirmed.fold(data)
            case Kind.RUN_RECOVERED:
                self.crashes += 1
            case Kind.RUN_BLOCKED:
                self.blocked = data["reason"]
            case Kind.RUN_RESUMED:
                self.crashes, self.forgiven, self.blocked = 0, self.steps, ""
            case Kind.RUN_RETRYING:
                self.crashes, self.forgiven = 0, self.steps
                self.restarts, self.restart_at = self.restarts + 1, data["until"]
            case Kind.RUN_OPENED:
                self.begun = True
            case Kind.CONTEXT_INJECTED:
                self.context = data
            case Kind.CONTEXT_SUMMARIZED:
                self.summary, self.crashes = data, 0
                self.usages.append(data["usage"])
            case Kind.VALUE_RECORDED:
                self.marks[data["mark"]] = data["value"]
                self.generated.receive(data["value"])
                # From the log, and not from the body, as a run can be ended by a process that has no code.
                if data["mark"].startswith("value:"):
                    self.generated.add(data["value"])
            case Kind.RUN_STEERED | Kind.BUDGET_WARNED:
                self.notes.setdefault(data["step"], []).append(Fact(kind, 0, data))
                self.warned = self.warned or kind == Kind.BUDGET_WARNED
            case Kind.RUN_CANCELLING:
                self.cancel, self.crashes = data, 0
                return True
        return False

    def _fold_result(self, key: str, kind: str, data: Data) -> None:
        self.trails.pop(key, None)
        self.crashes = 0
        if "call_id" not in data:
            self.generated.receive(data.get("result", data.get("value")))
        if "usage" in data and "child" in data:
            self._child_usages[data["child"]] = data["usage"]
        elif "usage" in data:
            self.usages.append(data["usage"])
        if "speaker" in data:
            self.speaker, self.route = data["speaker"], None
        if kind == Kind.OUTPUT_REJECTED:
            self.rejected.add(key)
        elif kind == Kind.MODEL_COMPLETED:
            self.steps, self.route = data["step"], data.get("route")
            self.unconfirmed.step = self.steps
            for index, name in enumerate(data.get("hosted", ())):
                self.passed.add(name, f"{key}.{index}")
            # From here on each call must get a result, even if it never starts.
            for index, call in enumerate([block for block in data["blocks"] if isinstance(block, ToolUse)]):
                key = call_key(self.steps, index)
                self.trails[key] = Trail(key, tool=call.name, call_id=call.id)

    def _fold_trail(self, trail: Trail, kind: str, data: Data) -> None:
        if "verdict" in data:
            self.passed.add(data["tool"], trail.key)
        match kind:
            case Kind.TOOL_STARTED:
                trail.tool, trail.arguments = data["tool"], data["arguments"]
                trail.attempt, trail.running, trail.until = data["attempt"], data["effect"], None
                trail.epoch, trail.voided = data["epoch"], False
                trail.worker = data.get("worker", "")
                if trail.doubt:
                    trail.doubt = {}
            case Kind.TOOL_RETRYING | Kind.MODEL_RETRYING:
                trail.running, trail.until = None, data.get("until")
                trail.failures += trail.until is not None
                trail.settles += tuple(data.get("settles", ()))
                trail.idempotency_key = data.get("idempotency_key", trail.idempotency_key)
                trail.arguments = data.get("arguments", trail.arguments)
            case Kind.TIMER_STARTED if "doubt" in data:
                trail.doubt = data["doubt"]
            case Kind.TIMER_STARTED if "limit" in data:
                trail.capped_until = data["until"]
            case Kind.TIMER_STARTED | Kind.SIGNAL_AWAITED:
                trail.until = data["until"]
            case Kind.CHILD_STARTED:
                self._fold_child_start(trail, data)
            case Kind.CHILD_RESUMING:
                trail.tool, trail.resuming = data["tool"], data["child"]
                self.children.add(data["child"])
                self.unheard[data["child"]] = data["tool"]
            case Kind.REQUEST_OPENED:
                trail.request, trail.announced = data, False
                trail.requests, trail.voided = trail.requests + 1, False
                if data["kind"] == RequestKind.APPROVAL:
                    trail.tool, trail.arguments, trail.asked = data["tool"], data["arguments"], data
                    trail.running = None  # format 1 went on past a failure that `_void` has put in doubt
                elif "about" in data:
                    self.unconfirmed.askers[data["about"]["id"]] = trail.key
                elif data["kind"] == RequestKind.DOUBT:
                    trail.doubt = {**trail.doubt, "ended_at": data.get("ended_at")}
            case Kind.REQUEST_ANNOUNCED:
                trail.announced = True
            case Kind.REQUEST_CLOSED:
                trail.request, self.crashes = None, 0
                if data["kind"] == RequestKind.DOUBT:
                    self.unconfirmed.settle(data["id"])
                if data["outcome"] == "approved" and "invalid" not in data:
                    trail.approvals = (data,) if "arguments" in data else (*trail.approvals, data)
                    trail.arguments = data.get("arguments", trail.arguments)
                    trail.edited = trail.edited or "arguments" in data


def _retried(facts: Sequence[Fact]) -> set[int]:
    """The positions of the failures that a run died of. Resuming it tries those effects again."""
    last: dict[str, int] = {}
    retried: set[int] = set()
    for index, fact in enumerate(facts):
        if fact.kind in RESULTS:
            last[fact.data["key"]] = index
        retried.update(last[key] for key in fact.data.get("retry", ()))
    return retried
