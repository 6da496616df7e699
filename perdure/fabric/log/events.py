"""The stored format: the fields of every kind of event.

A run's log outlives the code that wrote it, so these fields are a promise. A later release may add an
optional field, and never removes one or changes its meaning. The API snapshot pins them.

Write an event by calling its type, as in `log.record(TIMER_FIRED({"key": key}))`, and read one with
`TIMER_FIRED.of(event)`. mypy then checks the fields on both sides.

Every event about an effect has that effect's `key`, which is the same on every replay:

    model:3             the loop's third model call
    call:3.0            the first tool call of that reply
    tool:pay:<digest>:1 a workflow's first call of `pay` with those arguments
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NotRequired, TypedDict, TypeVar, cast

from perdure.agents.searches import Search
from perdure.fabric.log.unconfirmed import UnconfirmedCall
from perdure.fabric.storage.store import Data
from perdure.kernel.messaging.events import EventKind as Kind

Fields = TypeVar("Fields", bound=Mapping[str, object])

Flattened = Any
"""A dataclass of the kernel, such as `Usage`, when it is written. It is read back as a dict of its fields."""

NewEvent = tuple[str, Data]
"""The kind and the fields of an event that is yet to be encoded."""


@dataclass(slots=True)
class DecodedEvent:
    kind: str
    at: float
    data: Data


TYPES: dict[str, "EventType[Any]"] = {}


class EventType(Generic[Fields]):
    """Ties a kind of event to its fields."""

    def __init__(self, kind: Kind, fields: type[Fields]) -> None:
        self.kind = kind.value
        self.fields = fields
        TYPES[self.kind] = self

    def __call__(self, data: Fields) -> NewEvent:
        return self.kind, data

    def of(self, event: DecodedEvent) -> Fields | None:
        """The event's fields, if it is of this kind."""
        return cast(Fields, event.data) if event.kind == self.kind else None


def call_key(step: int, index: int) -> str:
    return f"call:{step}.{index}"


def is_call_key(key: str) -> bool:
    return key.startswith("call:")


def place(run_id: str, seq: int) -> str:
    """How one event names another."""
    return f"{run_id}/{seq}"


def at_place(place: str) -> tuple[str, int]:
    run_id, _, seq = place.rpartition("/")
    return run_id, int(seq)


# What a model was sent. See `sent.py`.


class Stretch(TypedDict, total=False):
    """Some of a request's messages. A pair of numbers is a start and an end."""

    last: list[int]
    """As the last request had them."""
    thread: list[int]
    """As the thread has them."""
    message: Data
    """One message, as a delta."""
    like: int
    """The thread's message to which that delta applies."""


class Sent(TypedDict, total=False):
    thread: int
    """How many messages the thread had, from its last summary on."""
    head: Data
    """A delta, if anything but the messages differs from the last request."""
    messages: list[Stretch]
    """Left out if they are those of the last request, and then the thread's new ones."""
    anew: bool
    """It builds on no earlier request, as those do not fit the thread."""
    step: int
    """Set if the request had no reply. The next is then not told apart from it."""
    missing: str
    """In place of the rest: why the request is not stored."""


class WithSent(TypedDict, total=False):
    sent: Sent


# A run as a whole.


class Home(TypedDict):
    agent: str
    thread: str


class Inherited(TypedDict, total=False):
    """What a child is handed so that its ancestors' rules apply to it."""

    parent: str
    limits: dict[str, Data]
    """Each budget that covers the run, by the run that has it."""
    governors: list[str]
    """The agents whose policies apply."""
    ancestors: list[str]
    """The agents whose recorded policies its worker must have."""
    scopes: dict[str, str]
    """For each owner of policies, the counter that `cap_calls` counts on."""
    requesters: list[str]
    """The callers of its ancestors, none of whom may approve its calls by a role."""
    acts_for: Home
    """In a script: the conversation that it serves."""
    output_format: int
    """Set if its parent is of an older format, and must be able to read the output."""
    rewinds: list[str]
    """The rewinds whose precedents bind it, nearest last. A rewind names itself."""


class Copied(TypedDict, total=False):
    copied_from: str
    """In a rewind: the place of the event that this is a copy of."""


class Rewind(TypedDict):
    of: str
    to: int
    first: str
    """The run that began its family, which is `of` unless that is a rewind too."""
    flat_keys: NotRequired[bool]
    """Its effects have the keys that format 1 gave them."""


class Replaced(TypedDict):
    """The runs that the thread's history leaves out from here on, with their rewinds."""

    runs: list[str]
    turn: int
    """That of the earliest."""
    calls: NotRequired[list[UnconfirmedCall]]
    """Their `once` calls that took effect, which no later run may repeat for not knowing of them."""


class LeftBehind(TypedDict):
    """What the kept effects have sent to a child that had no outcome yet."""

    messages: int
    cancelled: bool


class RunRewound(TypedDict):
    """It follows a rewind's copies."""

    of: str
    to: int
    left_behind: dict[str, LeftBehind]


class RunStarted(Inherited, Copied):
    input: Any
    caller: Flattened
    metadata: Mapping[str, Any]
    budget: Flattened
    salt: NotRequired[str]
    """The secret that keeps the ids which the run derives from being guessed."""
    input_digest: NotRequired[str]
    """That of the input as it was given. If it is there, `input` has been validated."""
    supervision: NotRequired[Flattened]
    not_before: NotRequired[float]
    would_steer: NotRequired[bool]
    """Its input was to steer the run that had the thread, and there was none."""
    trace: NotRequired[str]
    topic: NotRequired[str]
    fork: NotRequired[Data]
    rewind: NotRequired[Rewind]
    replaces: NotRequired[Replaced]
    origin: NotRequired[Data]
    privacy: NotRequired[str]
    unconfirmed: NotRequired[list[UnconfirmedCall]]
    usage: NotRequired[Flattened]
    """After a restart: what the earlier rounds used."""


class Empty(TypedDict):
    pass


class RunBlocked(TypedDict):
    code: str
    reason: str


class GivenUp(TypedDict, total=False):
    given_up_at: int
    """Set if the run was cancelled only because its parent stopped waiting, at this event of the parent's."""


class Cancel(GivenUp):
    reason: str


THE_CANCEL = "cancel"
"""Among the keys in `retry`: a resume takes back the cancel that the body was handed."""


class RunCancelled(Cancel):
    retry: NotRequired[list[str]]
    """As in `RunFailed`. Only a run that has this field can be continued, and only by its parent."""


class RunCompleted(TypedDict):
    output: Any
    speaker: NotRequired[str]
    """The agent that gave the output, if the conversation was handed to another."""


class RunFailed(GivenUp, WithSent):
    code: str
    message: str
    type: str
    at: str
    retry: list[str]
    """The keys of the failed effects that the run died of. A resume tries those again."""


class RunRetrying(RunFailed):
    until: float


class RunEnding(TypedDict):
    """The run's last event, stored ahead. From here on no cancel or steering changes how the run ends."""

    kind: str
    data: Data


class ValueRecorded(Copied):
    mark: str
    value: Any


# What the model is told, besides the results of its calls.


class Steering(Copied):
    id: str
    input: Any
    caller: Flattened


class Note(TypedDict):
    step: int
    """The model call before which it is told."""
    label: str


class RunSteered(Steering, Note):
    pass


class BudgetWarned(Note):
    budget: str
    message: str


class ContextInjected(Copied):
    label: str
    message: str
    kept: list[str]
    dropped: list[str]
    failed: dict[str, str]
    searches: NotRequired[list[Search]]
    memory: NotRequired[Data]


class ContextSummarized(TypedDict):
    through: str
    """The id of the last message that the summary covers."""
    message: str
    messages: int
    tokens: int
    model: str
    usage: Flattened
    memory: Data
    speaker: str
    unconfirmed: NotRequired[list[UnconfirmedCall]]


class MessageCopied(TypedDict, total=False):
    """In a fork: those fields of the original event of which its message is made."""

    copy_of: str
    said_at: float
    """The time of the original."""
    label: str
    input: Any
    caller: Flattened
    blocks: Sequence[Any]
    text: str
    message: str
    speaker: str
    call_id: str
    tool: str
    result: Any
    type: str
    note: str
    unconfirmed: list[UnconfirmedCall]
    settles: list[str]


# Parts that several effects' events share.


class OfEffect(Copied):
    key: str
    closed: NotRequired[bool]
    """The body had stopped waiting for the effect, and is not handed this."""


class FromRecord(TypedDict, total=False):
    recorded: str
    """In a rewind: nothing was done. The result is that of the event at this place, or of this doubt."""


class Judged(TypedDict, total=False):
    """What the policies made of a call."""

    verdict: str
    reason: str
    owner_only: bool
    """Only in format 1: the tool needed owner trust."""


class Report(TypedDict):
    """What a tool has given to `ctx.progress`."""

    text: str
    fraction: float | None


class OfAModel(TypedDict, total=False):
    call_id: str
    """Set if a model made the call. An intent has it only if a guest makes that call a second time."""


class Labels(OfAModel, total=False):
    """How the event that ends a call is shown."""

    note: str
    extra: Data
    """What a guest's framework needs of the call, besides its result."""
    seconds: float
    speaker: str
    """For a handoff: the agent that has the conversation from here on."""
    duplicate_of: str
    progress: Report
    """The tool's last report, for the readers whom it has not reached."""
    searches: list[Search]


class OnceCalls(TypedDict, total=False):
    """How the event changes the run's unconfirmed calls."""

    unconfirmed: list[UnconfirmedCall]
    settles: list[str]
    confirms: UnconfirmedCall
    completed: list[UnconfirmedCall]


class Risk(StrEnum):
    """What the failure of a `once` call shows about its effect."""

    NONE = "none"
    """The tool did not begin, or said that nothing happened."""
    CORRECTION = "correction"
    """The tool objected to the arguments."""
    POSSIBLE = "possible"


class ErrorDetails(Judged, total=False):
    at: str
    risk: Risk
    final: bool
    """Not even a resume tries it again."""
    key_is_spent: bool
    """The tool raised `RemoteTaskFailed`, so its idempotency key would only give this error again."""
    code: str


class Error(ErrorDetails):
    type: str
    message: str


class SettledBy(TypedDict, total=False):
    """Who said so, if it was not the attempt itself: a person, `reconcile` or a late result."""

    by: str
    trust: str


class SameAsBefore(TypedDict, total=False):
    """What the next attempt takes over from the earlier call that it tries again."""

    idempotency_key: str
    arguments: Data


# Models.


class ModelCompleted(OfEffect, WithSent):
    step: int
    take: str
    """Which try of the call this is. Live text with another `take` is void."""
    blocks: Sequence[Any]
    stop: str
    model: str
    usage: Flattened
    context: Data
    seconds: float
    memory: NotRequired[Data]
    route: NotRequired[Data]
    hosted: NotRequired[list[str]]
    left_out: NotRequired[Sequence[Data]]
    speaker: NotRequired[str]


class ModelRetrying(OfEffect, WithSent):
    step: int
    take: str
    code: str
    message: str
    until: float
    failed_at: NotRequired[float]


class ModelInterrupted(OfEffect, WithSent):
    text: str
    take: NotRequired[str]


class Explained(OfEffect):
    message: str


# Tools.


class ToolStarted(OfEffect, Judged, OfAModel):
    """The intent. Until an outcome follows it, the attempt may or may not have happened."""

    tool: str
    arguments: Data
    effect: str
    attempt: int
    epoch: int
    worker: NotRequired[str | None]
    defaults: NotRequired[list[str]]
    """The arguments that were not given, but generated."""
    pending: NotRequired["PendingCall"]
    """What a tool that has a `first_state` is given if this attempt is interrupted."""


class PendingCall(TypedDict):
    """What a tool has left for the next round of its call."""

    state: Data
    under_way: bool
    since: float
    acts: NotRequired[bool]
    begun: NotRequired[bool]
    """The next round acts, and has been begun."""
    worker: NotRequired[str | None]
    """The worker that has the connection which the next round needs."""
    answer: NotRequired[Any]
    """Never stored here. It is taken from the event that closes the question."""


class ToolEnded(OfEffect, Labels, OnceCalls, SettledBy, FromRecord):
    tool: str
    attempt: NotRequired[int]


class ToolCompleted(ToolEnded, ErrorDetails):
    result: Any
    arguments: NotRequired[Data]
    """Only with `recorded`, as there is no intent then."""
    type: NotRequired[str]
    message: NotRequired[str]
    """With `type`: the tool's own error, in place of which middleware gave the result."""


class ToolFailed(ToolEnded, Error):
    pass


class ToolRetrying(ToolEnded, Error, SameAsBefore):
    until: float | None


# Requests.


class RequestDetails(Judged, total=False):
    # A question's.
    schema: Data
    call: str
    pending: PendingCall
    """A tool asks, between two rounds of its call."""
    # An approval's.
    trust: str
    allow_self: bool
    other_approvers: list[str]
    approved_by: list[str]
    requesters: list[str]
    # A doubt's.
    attempt: int
    ended_at: float | None
    needs_result: str
    reopened: bool
    restored: bool
    """No attempt is known of, but the database may have lost one."""
    straggler: bool
    """Only in format 1: the attempt's thread went past its timeout."""
    about: UnconfirmedCall
    """The earlier call that is in doubt, if it is not this effect's own attempt."""


class RequestOpened(OfEffect, RequestDetails):
    id: str
    kind: str
    tool: str | None
    arguments: Data
    prompt: str
    to: str | None
    expires_at: float | None
    opened_at: float
    agent: str
    thread: str
    caller: str


class RequestAnnounced(OfEffect):
    id: str


class RequestClosed(OfEffect, SettledBy, ErrorDetails):
    id: str
    kind: str
    to: str | None
    outcome: str
    arguments: NotRequired[Data]
    """An approver's edit."""
    answer: NotRequired[Any]
    """The answer to a tool's question."""
    comment: NotRequired[str]
    """The `reason` of an approval or of a doubt's decision, which is for people and not for the model."""
    invalid: NotRequired[str]
    """Why the decision does not count, so that the request is made again."""
    own_run: NotRequired[bool]
    override: NotRequired[bool]
    type: NotRequired[str]
    message: NotRequired[str]
    backoff: NotRequired[bool]


class QuestionAnswered(OfEffect):
    value: Any
    by: str


# Timers, signals and topics.


class DoubtState(TypedDict, total=False):
    """What is known of the end of an attempt that is in doubt."""

    cause: str
    since: float
    ended_at: float | None
    gone_at: float | None
    """When its worker was first seen to be gone."""


class Place(TypedDict):
    """Where a call stands in the queue for a model that has limits."""

    model: str
    position: float


class TimerStarted(OfEffect):
    until: float
    doubt: NotRequired[DoubtState]
    """The timer waits for `reconcile` to be worth asking again."""
    limit: NotRequired[str]
    """The timer waits for this spending cap's period to end."""
    held_since: NotRequired[float]
    """The timer holds back a model call, which has been waiting since then."""
    reason: NotRequired[str]
    place: NotRequired[Place]
    pending: NotRequired[PendingCall]
    """The timer waits for the next round of a call. Later pauses are not recorded."""
    begun: NotRequired[bool]
    """The wait is over, and a round that acts begins. False takes that back."""


class SignalAwaited(OfEffect):
    name: str
    call: str
    until: float | None
    schema: NotRequired[Data]
    """The JSON Schema of the value, if the run asks for a type."""


class SignalReceived(OfEffect):
    name: str
    value: Any


class SignalSkipped(SignalReceived):
    message: str


class TopicPublishing(OfEffect):
    """The intent, by which a rewind knows of a publication that was cut short."""

    call: str
    topic: str
    id: str
    shown: str
    fingerprints: list[str]


class TopicPublished(OfEffect, FromRecord):
    call: str
    topic: str
    followers: int


class ValueComputed(OfEffect):
    value: Any


# Children.


class EarlierTries(OnceCalls, total=False):
    fingerprints: list[str]
    """Those of the call, by which a later equal call finds this child."""
    replaces: str
    """The earlier child that this one stands in for."""
    heard: list[str]
    """The notes of stopped children whose calls this child was handed."""


class OfChild(OfEffect):
    child: str


class ChildStarted(OfChild, Judged, EarlierTries, FromRecord):
    tool: str
    thread: str
    call: NotRequired[str]
    detached: NotRequired[bool]
    after: NotRequired[int]
    """For a child that was resumed: the number of its last event before that."""


class ChildResuming(OfChild, OnceCalls):
    tool: str


class ChildMessaging(TypedDict):
    """A run outside the tree may get a signal or steering now. A rewind must know, if no more is logged."""

    key: str
    deed: str
    """The name under which a rewind compares it (see `made_calls.py`)."""
    shown: str
    fingerprints: list[str]


class ChildMessaged(OfChild, FromRecord):
    subject: str
    shown: NotRequired[str]
    fingerprints: NotRequired[list[str]]
    """These two are for a signal to a detached child, which a rewind must not send again."""


class ChildEnded(OfEffect, Labels, OnceCalls):
    tool: str
    child: NotRequired[str]
    usage: NotRequired[Flattened]


class ChildCompleted(ChildEnded):
    result: Any
    output_of: NotRequired[str]


class ChildFailed(ChildEnded, Error):
    pass


RUN_STARTED = EventType(Kind.RUN_STARTED, RunStarted)
RUN_OPENED = EventType(Kind.RUN_OPENED, Empty)
RUN_RECOVERED = EventType(Kind.RUN_RECOVERED, Empty)
RUN_ISOLATED = EventType(Kind.RUN_ISOLATED, Empty)
RUN_BLOCKED = EventType(Kind.RUN_BLOCKED, RunBlocked)
RUN_RESUMED = EventType(Kind.RUN_RESUMED, Empty)
RUN_RETRYING = EventType(Kind.RUN_RETRYING, RunRetrying)
RUN_RESTARTED = EventType(Kind.RUN_RESTARTED, RunStarted)
RUN_REWOUND = EventType(Kind.RUN_REWOUND, RunRewound)
RUN_STEERED = EventType(Kind.RUN_STEERED, RunSteered)
RUN_CANCELLING = EventType(Kind.RUN_CANCELLING, Cancel)
RUN_ENDING = EventType(Kind.RUN_ENDING, RunEnding)
RUN_COMPLETED = EventType(Kind.RUN_COMPLETED, RunCompleted)
RUN_FAILED = EventType(Kind.RUN_FAILED, RunFailed)
RUN_CANCELLED = EventType(Kind.RUN_CANCELLED, RunCancelled)
MODEL_COMPLETED = EventType(Kind.MODEL_COMPLETED, ModelCompleted)
MODEL_RETRYING = EventType(Kind.MODEL_RETRYING, ModelRetrying)
MODEL_INTERRUPTED = EventType(Kind.MODEL_INTERRUPTED, ModelInterrupted)
OUTPUT_REJECTED = EventType(Kind.OUTPUT_REJECTED, Explained)
TOOL_STARTED = EventType(Kind.TOOL_STARTED, ToolStarted)
TOOL_RETRYING = EventType(Kind.TOOL_RETRYING, ToolRetrying)
TOOL_COMPLETED = EventType(Kind.TOOL_COMPLETED, ToolCompleted)
TOOL_FAILED = EventType(Kind.TOOL_FAILED, ToolFailed)
REQUEST_OPENED = EventType(Kind.REQUEST_OPENED, RequestOpened)
REQUEST_ANNOUNCED = EventType(Kind.REQUEST_ANNOUNCED, RequestAnnounced)
REQUEST_CLOSED = EventType(Kind.REQUEST_CLOSED, RequestClosed)
TIMER_STARTED = EventType(Kind.TIMER_STARTED, TimerStarted)
TIMER_FIRED = EventType(Kind.TIMER_FIRED, OfEffect)
TIMER_CANCELLED = EventType(Kind.TIMER_CANCELLED, OfEffect)
CHILD_STARTED = EventType(Kind.CHILD_STARTED, ChildStarted)
CHILD_RESUMING = EventType(Kind.CHILD_RESUMING, ChildResuming)
CHILD_ACKNOWLEDGED = EventType(Kind.CHILD_ACKNOWLEDGED, OfChild)
CHILD_MESSAGING = EventType(Kind.CHILD_MESSAGING, ChildMessaging)
CHILD_SIGNALLED = EventType(Kind.CHILD_SIGNALLED, ChildMessaged)
CHILD_CANCELLING = EventType(Kind.CHILD_CANCELLING, ChildMessaged)
CHILD_COMPLETED = EventType(Kind.CHILD_COMPLETED, ChildCompleted)
CHILD_FAILED = EventType(Kind.CHILD_FAILED, ChildFailed)
SIGNAL_AWAITED = EventType(Kind.SIGNAL_AWAITED, SignalAwaited)
SIGNAL_SKIPPED = EventType(Kind.SIGNAL_SKIPPED, SignalSkipped)
SIGNAL_RECEIVED = EventType(Kind.SIGNAL_RECEIVED, SignalReceived)
QUESTION_ANSWERED = EventType(Kind.QUESTION_ANSWERED, QuestionAnswered)
WAIT_EXPIRED = EventType(Kind.WAIT_EXPIRED, Explained)
WAIT_CANCELLED = EventType(Kind.WAIT_CANCELLED, OfEffect)
TOPIC_PUBLISHING = EventType(Kind.TOPIC_PUBLISHING, TopicPublishing)
TOPIC_PUBLISHED = EventType(Kind.TOPIC_PUBLISHED, TopicPublished)
VALUE_RECORDED = EventType(Kind.VALUE_RECORDED, ValueRecorded)
VALUE_COMPUTED = EventType(Kind.VALUE_COMPUTED, ValueComputed)
BUDGET_WARNED = EventType(Kind.BUDGET_WARNED, BudgetWarned)
CONTEXT_INJECTED = EventType(Kind.CONTEXT_INJECTED, ContextInjected)
CONTEXT_SUMMARIZED = EventType(Kind.CONTEXT_SUMMARIZED, ContextSummarized)
MESSAGE_COPIED = EventType(Kind.MESSAGE_COPIED, MessageCopied)


def _kinds(*types: EventType[Any]) -> frozenset[str]:
    return frozenset(each.kind for each in types)


RUN_ENDINGS = _kinds(RUN_COMPLETED, RUN_FAILED, RUN_CANCELLED)
CHILD_ENDINGS = _kinds(CHILD_COMPLETED, CHILD_FAILED)
CALL_ENDINGS = _kinds(TOOL_COMPLETED, TOOL_FAILED) | CHILD_ENDINGS

RESULTS = CALL_ENDINGS | _kinds(
    MODEL_COMPLETED,
    OUTPUT_REJECTED,
    TIMER_FIRED,
    CHILD_ACKNOWLEDGED,
    CHILD_SIGNALLED,
    CHILD_CANCELLING,
    SIGNAL_RECEIVED,
    QUESTION_ANSWERED,
    WAIT_EXPIRED,
    TOPIC_PUBLISHED,
    VALUE_COMPUTED,
)
"""The events that end an effect and are handed to the body, unless they are marked `closed`."""
