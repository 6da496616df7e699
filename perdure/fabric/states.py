"""The life of a run: every way in which its status can change.

    queued -> running -> completed | failed | cancelled
       ^         |
       +-- waiting | blocked

A backend applies whichever `Transition` it is given, so a writer with a wrong idea of a run's status could
bring an ended run back to life. Every writer therefore gets its transition from `transition`, which checks
it against `MOVES`. The commit's fence then makes sure that the run still has the status that was checked.
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from perdure.kernel.runtime.commit import Transition, Wakeup
from perdure.kernel.runtime.records import Status

MAX_REASON = 2000
"""The characters of a reason that are kept. The run's row is read often, and so is kept narrow."""

MAX_CODE = 100
"""The same for a code, which goes into an index. Perdure's own are a word or two."""

IN_DOUBT = "doubt"
"""The code of a run that is blocked until a doubt is settled."""


class Move(Enum):
    # A backend makes these three by itself.
    CLAIM = auto()
    """A worker leases the run."""
    WAKE = auto()
    """A message, a timer or a worker's start makes a parked run due."""
    TAKE_OVER = auto()
    """The run's worker has died."""

    REQUEUE = auto()
    """The worker gives the run back, to be replayed here or elsewhere."""
    WAIT = auto()
    """The run has nothing to do until a message or a time."""
    BLOCK = auto()
    """The run needs a person, or other code."""
    SEIZE = auto()
    """A client takes the run from its worker, to end it by force."""
    RESUME = auto()
    """A person or the run's parent has it go on."""
    TAKE_BACK = auto()
    """The run's parent had cancelled it, has been resumed, and wants it after all."""
    COMPLETE = auto()
    FAIL = auto()
    CANCEL = auto()


class Rule(NamedTuple):
    sources: frozenset[Status]
    target: Status


UNFINISHED = frozenset(status for status in Status if not status.ended)
_RUNNING = frozenset({Status.RUNNING})

MOVES = {
    Move.CLAIM: Rule(frozenset({Status.QUEUED}), Status.RUNNING),
    Move.WAKE: Rule(frozenset({Status.WAITING, Status.BLOCKED}), Status.QUEUED),
    Move.TAKE_OVER: Rule(_RUNNING, Status.QUEUED),
    Move.REQUEUE: Rule(_RUNNING, Status.QUEUED),
    Move.WAIT: Rule(_RUNNING, Status.WAITING),
    Move.BLOCK: Rule(_RUNNING, Status.BLOCKED),
    # Its commit has no fence, which a busy worker would keep moving. So the run may just have parked.
    Move.SEIZE: Rule(UNFINISHED, Status.WAITING),
    Move.RESUME: Rule(frozenset({Status.BLOCKED, Status.FAILED}), Status.QUEUED),
    Move.TAKE_BACK: Rule(frozenset({Status.CANCELLED}), Status.QUEUED),
    # A client may end a run that no worker has: by force, or as a worker had already decided to end it.
    Move.COMPLETE: Rule(UNFINISHED, Status.COMPLETED),
    Move.FAIL: Rule(UNFINISHED, Status.FAILED),
    Move.CANCEL: Rule(UNFINISHED, Status.CANCELLED),
}


class IllegalMove(Exception):
    """A bug in Perdure: a writer tried a move that the run's status does not allow."""


def transition(
    move: Move,
    status: Status,
    reason: str = "",
    *,
    at: float | None = None,
    on_start: bool = False,
    passed_by: Iterable[str] = (),
    code: str = "",
) -> Transition:
    """The move for a run that has this status. `at` and `on_start` say what wakes it besides a message."""
    rule = MOVES[move]
    if status not in rule.sources or rule.target is Status.RUNNING:
        raise IllegalMove(f"No commit can make the move {move.name} on a run that is {status}.")
    text = _storable(reason[:MAX_REASON])
    return Transition(rule.target, text, Wakeup(at, on_start), tuple(sorted(passed_by)), stored_code(code))


def stored_code(code: object) -> str:
    """A code as a run's row holds it. An application can raise `RunFailed` with any."""
    return _storable(str(code)[:MAX_CODE])


def _storable(text: str) -> str:
    """PostgreSQL's text holds neither NUL nor half of a surrogate pair."""
    return text.replace("\0", "\\0").encode("utf-8", "backslashreplace").decode()
