"""The one way in which runs change.

If events, messages and statuses were written one by one, a crash could land between any two of them. So all
that a step changes is one `Commit`, a plain value, which a backend applies whole or not at all. It does so
only if the commit's preconditions hold while the run's row is locked. They stop the races between writers:

- `fence`: two workers believe that they have the run, or a client's view of it is out of date.
- `mail`: a message comes just as the run parks, ends or starts a child.
- `unfinished`, a `required` settlement, a new run's id: two clients decide the same thing at once.

A backend knows nothing else of the engine's rules. `infrastructure/storage/rules.py` is the reference.
"""

from dataclasses import dataclass
from enum import StrEnum

from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import FORMAT, RequestRecord, Spend, Status
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.history import Entry


@dataclass(frozen=True, slots=True)
class Fence:
    """The run's epoch and last event, as the writer knows them."""

    epoch: int
    seq: int


@dataclass(frozen=True, slots=True)
class NewRun:
    """A run to start, with its first event.

    It joins its thread's queue at once, or at the time `not_before`. One that must be `alone`
    refuses a thread that has an unfinished run.
    """

    lineage: tuple[str, ...]
    agent: str
    thread: str
    first: Entry
    priority: int = 0
    not_before: float | None = None
    alone: bool = False
    format: int = FORMAT
    fresh: bool = False
    """No other commit knows its thread yet, so a backend need neither lock nor read that."""
    attribution: Attribution | None = None
    """For a backend that has `Erasure`."""

    @property
    def id(self) -> str:
        """The new run's id, which is the last of its lineage."""
        return self.lineage[-1]


@dataclass(frozen=True, slots=True)
class Settlement:
    """Closes a request if it is open. If it is not, a `required` settlement refuses the whole commit."""

    request_id: str
    outcome: bytes
    required: bool = False


@dataclass(frozen=True, slots=True)
class Wakeup:
    """What wakes a parked run, besides any message: a time, or the start of a worker."""

    at: float | None = None
    on_start: bool = False


@dataclass(frozen=True, slots=True)
class Transition:
    """Takes the run from its worker. It can lead to any status but `running`."""

    status: Status
    reason: str = ""
    wakeup: Wakeup = Wakeup()
    passed_by: tuple[str, ...] = ()
    """The run's new `passed_by`, for a scheduler that has `Routing`."""
    code: str = ""
    """The run's new `code`. Waking a run empties it."""


@dataclass(frozen=True, slots=True)
class Overlooked:
    """The messages whose subject begins with `prefix`, except for those with one of the subjects `but`."""

    prefix: str
    but: tuple[str, ...] = ()

    def covers(self, subject: str) -> bool:
        """Whether a message with this subject is one of those that are overlooked."""
        return subject.startswith(self.prefix) and subject not in self.but


@dataclass(frozen=True, slots=True, kw_only=True)
class Commit:
    """A change to the run `run_id`, and to others of its tenant. It applies whole or not at all."""

    id: str
    tenant: str
    run_id: str
    at: float

    # Preconditions. `start` and `close` can add their own.
    fence: Fence | None = None
    epoch: int | None = None
    """A weaker fence, for a commit that a worker makes beside its log's own."""
    mail: int | None = None
    """The run's mail counter must be this, so that it does not park or end over unseen mail."""
    overlooked: Overlooked | None = None
    """The counter may be higher than `mail`, if these are all the unconsumed messages beyond that.

    A backend that ignores this is only stricter: a run on it cannot park or end while signals keep coming.
    """
    unfinished: bool = False
    max_children: tuple[tuple[str, int], ...] = ()
    """Each of these runs, if it exists, must have spent fewer children than that. Judged last."""

    # Changes, in the order in which they apply.
    start: tuple[NewRun, ...] = ()
    events: tuple[Entry, ...] = ()
    base: int | None = None
    spend: Spend | None = None
    charge: tuple[str, ...] = ()
    """The other runs to which `spend` is added."""
    consume: tuple[str, ...] = ()
    open: tuple[RequestRecord, ...] = ()
    close: tuple[Settlement, ...] = ()
    next: Transition | None = None
    deliver: tuple[Message, ...] = ()
    notices: tuple[Notice, ...] = ()
    """For a backend that has an `Outbox`."""
    shared: tuple[Slip, ...] = ()
    """For a backend that has `Erasure`: slips of this tenant, with no `due`, that many runs refer to."""


class Outcome(StrEnum):
    """Whether a commit was applied, or which of its preconditions failed."""

    APPLIED = "applied"
    REPEATED = "repeated"
    """It was applied before: it is the run's last fenced commit, or it has no fence and its first
    message is known."""
    NO_RUN = "no_run"
    STALE = "stale"
    ENDED = "ended"
    MAIL = "mail"
    ID_USED = "id_used"
    THREAD_BUSY = "thread_busy"
    SETTLED = "settled"
    OVER_BUDGET = "over_budget"


_OK = frozenset({Outcome.APPLIED, Outcome.REPEATED})


@dataclass(frozen=True, slots=True)
class Verdict:
    """`mail` is the run's counter. `woke` says that the commit made some run claimable."""

    outcome: Outcome
    mail: int = 0
    woke: bool = False

    @property
    def ok(self) -> bool:
        """Whether the commit has been applied, now or before."""
        return self.outcome in _OK
