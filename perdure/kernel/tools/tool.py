"""What a tool is, and what the runtime must know to call it safely.

A worker can die after a tool has acted and before its result is stored. Nothing in the log can then say
whether the call happened. A tool's `Effect` says what may be done about that: run it again, run it again with
the same key, or stop and find out. The default is the last, as it is the only one that is always safe.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from perdure.kernel.core.content import Origin
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import ROLE, CancellationToken, RunMeta, Trust, checked_addressee
from perdure.kernel.core.options import Duration, choice, seconds
from perdure.kernel.tools.pending import Resumed

if TYPE_CHECKING:  # type checkers have this module built in, and `typing` has no defaults before 3.13
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", covariant=True, default=Any)
else:
    Deps = TypeVar("Deps", covariant=True)

LEAF = "A tool cannot wait, ask or call others. Make it a @workflow, which an agent can be given as a tool."

MAX_APPROVERS = 100
"""Of one role, for one call. Each request lists those who have approved before it."""

QUIET = 30
"""Most clients and proxies give up on a request within this many seconds, so by then it has landed."""


class Effect(StrEnum):
    """What a second execution of a tool would do."""

    READ = "read"
    """The tool changes nothing outside, so it may run again."""
    IDEMPOTENT = "idempotent"
    """The tool may run again with the same idempotency key."""
    ONCE = "once"
    """The runtime never repeats the tool on its own: an interrupted call is in doubt."""
    TRANSACTION = "transaction"
    """The tool writes only through `ctx.connection`, which commits with its result or not at all."""


@dataclass(frozen=True, slots=True)
class Approval:
    """A person must agree first. `to` is a caller's id or "role:NAME", and without it an owner must.

    At `timeout` the call is denied. With `allow_self`, the run's own caller may approve by holding the role.
    `count` is how many different holders of the role must agree, one after the other.
    """

    to: str | None = None
    timeout: Duration | None = None
    prompt: str = ""
    allow_self: bool = False
    count: int = 1

    def __post_init__(self) -> None:
        if self.to is not None:
            checked_addressee(self.to, "Approval(to=)")
        if self.timeout is not None:
            seconds(self.timeout, "Approval(timeout=)", ConfigError)
        if type(self.count) is not int or not 1 <= self.count <= MAX_APPROVERS:
            raise ConfigError(f"Approval(count=) is {self.count!r}. Give a number from 1 to {MAX_APPROVERS}.")
        if self.count > 1 and not (self.to or "").startswith(ROLE):
            raise ConfigError('Approval(count=) needs several people to ask. Give to="role:NAME".')


@dataclass(frozen=True)
class ToolContext(RunMeta, Generic[Deps]):
    """What a tool may take as its first parameter: the fields of `RunMeta`, and those of this call.

    Attributes:
        idempotency_key: The same for every attempt of one call. Pass it to the system that the tool changes.
        attempt: Which try this is, counted from 1.
        deps: What `connect(deps=)` provides, such as clients. `ToolContext[MyDeps]` gives it a type.
        cancellation: Says when the result is no longer wanted.
        connection: The open database transaction, only for a tool with `effect="transaction"`.
        on_progress: Gets what `progress` is given. Set it to test a tool.
    """

    idempotency_key: str
    attempt: int
    deps: Deps
    cancellation: CancellationToken
    connection: Any = None
    on_progress: Callable[[str, float | None], None] | None = field(
        default=None, kw_only=True, repr=False, compare=False
    )
    resumed: Resumed | None = field(default=None, kw_only=True, repr=False, compare=False)
    """Set if the tool has raised `Pending` in this call, as those of MCP servers do."""

    def progress(self, text: str, fraction: float | None = None) -> None:
        """Tell the run's readers how far the call has got. Call it from any thread, as often as you like."""
        if not isinstance(text, str) or not (fraction is None or hasattr(fraction, "__float__")):
            raise ConfigError("ctx.progress takes a string, and then a number from 0 to 1 or None.")
        if fraction is not None:  # an estimate that is off must not fail a call that is half done
            fraction = None if math.isnan(fraction) else min(max(float(fraction), 0.0), 1.0)
        if self.on_progress:
            self.on_progress(text, fraction)

    if not TYPE_CHECKING:  # a type checker must still report these

        def __getattr__(self, name):
            if name in ("call", "start", "step", "sleep", "receive", "ask", "publish", "restart"):
                raise AttributeError(f"ToolContext has no {name}. {LEAF}")
            raise AttributeError(f"ToolContext has no {name}.")


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """What a model is told of a tool. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: Mapping[str, Any]
    native: Origin | None = None
    """For a tool that a provider defines: that provider, and the definition."""
    hosted: bool = False
    """True if that provider also runs the tool, so that no other can be offered it."""
    repeatable: bool = field(default=False, compare=False)
    """True if a hosted tool has been declared safe to repeat. No model is told of this."""


@dataclass(frozen=True, slots=True)
class ToolRules:
    """How the runtime treats a tool. A `blocking` tool runs in a thread, so it cannot be stopped."""

    effect: Effect = Effect.ONCE
    trust: Trust = Trust.USER
    timeout: float | None = None
    retries: int = 0
    blocking: bool = False
    quiet: float = QUIET
    """The seconds after an attempt in which `reconcile` cannot yet tell that it did not happen."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "effect", choice(Effect, self.effect, "A tool's effect", ConfigError))
        object.__setattr__(self, "trust", choice(Trust, self.trust, "A tool's trust", ConfigError))


class Gated(Protocol):
    """What a model or a workflow can call: a tool, or an agent as a tool."""

    @property
    def spec(self) -> ToolSpec:
        """What a model is told of it."""

    @property
    def rules(self) -> ToolRules:
        """How the runtime treats its calls."""

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arguments as the other methods take them. Raises `InvalidInput`."""

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | Sequence[Approval] | None:
        """The approval that this call needs, or several, if any."""


class Tool(Gated, Protocol):
    """Something that can be called. The runtime checks, approves and records each call for it."""

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        """Make one attempt at the call, with arguments that `validate` gave, and give its result."""

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        """The result of an interrupted call. Raises `NotExecuted` or `OutcomeUnknown`."""
