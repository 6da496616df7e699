"""How a tool that calls another system says that the call is not over yet.

The other side may have made a task of the call, or may want something from a person first. Waiting inside
the tool would hold a worker, and a crash would put the call in doubt. So the tool raises `Pending`. The
runtime records that and parks the run. Later, perhaps on another worker, it invokes the tool again with the
same arguments and with `ctx.resumed`. Each invocation is a *round* of the call.

A tool may also have a method `cancel(ctx)`. It is called once, if the run gives up a call that is under way.

A tool that can find out for itself what an interrupted first round did has a method
`first_state(idempotency_key, is_retry)`. What that gives is logged with each attempt's intent, and is the
state of its first round. From then on the call counts as under way, so a crash leads to another round, which
is told that it was `interrupted`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from perdure.kernel.core.errors import PerdureError


class RemoteTaskFailed(PerdureError):
    """The other system's task has ended without a result. It may have done a part of its work.

    A tool names its task after the idempotency key, so that a retry finds the task and begins no second one.
    Only once this error is in the log, where a person is shown it, does a retry get a new key.
    """


@dataclass(frozen=True, slots=True)
class Ask:
    """A question for the run's caller. The tool checks the answer against `schema`, and may ask again."""

    prompt: str
    schema: Mapping[str, Any]
    timeout: float | None = None
    when_moot: Callable[[Callable[[], None]], None] | None = None
    """Is given a function that withdraws the question, to call if the other side stops waiting."""
    for_owners: bool = False
    """It goes to the owners in place of the caller."""


@dataclass(eq=False)
class Pending(BaseException):
    """Ends a round. It is no `Exception`, so that middleware cannot take it for a failure."""

    reason: str
    """What the run waits for, as in "the task t-1 of MCP tickets"."""
    state: Mapping[str, Any]
    """Plain data for the next round. It goes into the log, so it holds no secret."""
    under_way: bool
    """Whether the other side has taken the work on.

    If not, nothing has happened yet, and the next round is a new attempt.

    If so, the same attempt goes on, and never begins again. Its later rounds must be safe to repeat, as a
    crash repeats them. When they cannot reach the other side they raise `Pending` again. Their errors count
    as the attempt's, and `NotExecuted` is no longer believed.
    """
    ask: Ask | None = None
    """The next round comes with the answer. Without a question it comes after a pause, which grows."""
    pause: float = 1
    """The least pause, in seconds."""
    acts: bool = False
    """The next round sends something, as any with an answer does. The log first says that it begins."""
    same_worker: bool = False
    """The next round needs a connection of this process. Others leave the run to it while it lives."""


@dataclass(frozen=True, slots=True)
class Resumed:
    """`state` is that of the last `Pending`. A question that expired or was withdrawn is not `answered`."""

    state: Mapping[str, Any]
    under_way: bool = False
    answered: bool = False
    answer: Any = None
    interrupted: bool = False
    """This round acts, and has been begun before. What it sent then may have arrived."""
