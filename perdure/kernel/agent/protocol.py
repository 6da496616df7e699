"""What the runtime runs, and what it offers to the code that it runs.

A run can stop on one worker and go on days later on another, but a Python function cannot be saved halfway.
So a resumed run executes its body again from the top, and gets the recorded result of each effect that has
already happened. That leads to the same place only if the body learns nothing except through its `Context`,
which therefore offers time and randomness as well as calls and waits.
"""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import (
    Any,
    Concatenate,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
    runtime_checkable,
)
from uuid import UUID

from perdure.kernel.agent.bounds import Budget
from perdure.kernel.agent.extensions import Extensions
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import Caller, Trust
from perdure.kernel.core.options import Duration, whole
from perdure.kernel.core.usage import Usage
from perdure.kernel.tools.tool import ToolContext

Output = TypeVar("Output", covariant=True)
Input = TypeVar("Input", contravariant=True)
In = TypeVar("In")
T = TypeVar("T")
P = ParamSpec("P")

Later: TypeAlias = Coroutine[Any, Any, T]


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """What the runtime must know of an agent before it runs it. `models` are names that must resolve."""

    input: Any = Any
    output: Any = Any
    description: str = ""
    trust: Trust = Trust.PUBLIC
    """The least trust that may start the agent."""
    budget: Budget = field(default_factory=Budget)
    extensions: Extensions = field(default_factory=Extensions)
    models: Sequence[str] = ()
    reaches: Sequence["AgentProtocol[Any] | str"] = ()
    """The agents that this one calls or hands off to, which must be registered with it."""
    concurrency: int | None = None
    """The most of its runs that execute at once, over all workers and tenants."""

    def __post_init__(self) -> None:
        if self.concurrency is not None:
            whole(self.concurrency, "concurrency", 1, 10**9, ConfigError)


@runtime_checkable
class AgentProtocol(Protocol[Output]):
    """Anything that the runtime can run, such as an `Agent` or a workflow."""

    @property
    def name(self) -> str:
        """The name under which it is registered, and which is stored with its runs."""

    @property
    def profile(self) -> Profile:
        """Its types, limits and extensions."""

    def admit(self, input: Any) -> Any:
        """The input as `run` takes it. Raises `InvalidInput`."""

    async def run(self, ctx: "Context", input: Any) -> Output:
        """The run's body. It is replayed, so it must do everything through `ctx`."""


class TypedAgent(AgentProtocol[Output], Protocol[Output, Input]):
    """An agent with the type of its input, which type checkers compare with the input that it is given.

    Every agent is one. An `Agent` takes `Any`, and a workflow that may be given no input also takes None.
    """

    async def run(self, ctx: "Context", input: Input) -> Output: ...


class Child(Protocol[Output]):
    """A run that a workflow has started."""

    @property
    def id(self) -> str:
        """The child's run id, which `rt.get` takes."""

    def result(self) -> Later[Output]:
        """Wait for the child to end, and give its output.

        Raises `RunFailed` or `RunCancelled`. Giving up the wait leaves the child running.
        """

    def signal(self, name: str, value: Any = None) -> Later[None]:
        """Send a value to the child's `ctx.receive(name)`."""

    def cancel(self, reason: str = "") -> Later[None]:
        """Ask the child to stop. To wait until it has, await `result`."""


class Context(Protocol):
    """A workflow's only way to the world: its first parameter, `ctx`.

    What is done through it is recorded, so a run that is replayed after a crash or a wait gets the same
    results and repeats nothing. It has the fields of `RunMeta`.
    """

    @property
    def run_id(self) -> str:
        """This run's id."""

    @property
    def tenant(self) -> str:
        """The tenant that the run belongs to."""

    @property
    def thread(self) -> str:
        """The name of the run's thread."""

    @property
    def caller(self) -> Caller:
        """On whose behalf the run goes."""

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The `metadata` with which the run was started."""

    @overload
    def call(self, agent: TypedAgent[T, In], /, input: In, **options: Unpack[StartOptions]) -> Later[T]: ...
    @overload
    def call(self, agent: TypedAgent[T, None], /, **options: Unpack[StartOptions]) -> Later[T]: ...
    @overload
    def call(self, agent: str, /, input: Any = None, **options: Unpack[StartOptions]) -> Later[Any]: ...
    @overload
    def call(
        self,
        tool: Callable[Concatenate[ToolContext[Any], P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Later[T]: ...
    # For sync tools. A plain T would fit async ones too, and mypy would then give Any for each that has an
    # Any in its signature, as a bare `ToolContext` does.
    @overload
    def call(
        self,
        tool: Callable[Concatenate[ToolContext[Any], P], Awaitable[T] | T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Later[T]: ...
    @overload
    def call(self, tool: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> Later[T]: ...
    @overload
    def call(self, tool: Callable[P, Awaitable[T] | T], /, *args: P.args, **kwargs: P.kwargs) -> Later[T]:
        """Run a tool, or an agent or workflow as a child, and give its result.

        A tool takes its own arguments. A child takes one input, and the keywords of `StartOptions`. Raises
        `ToolFailed` for a tool that raised or was denied, and `RunFailed` for a child that failed.
        """

    @overload
    def start(
        self, agent: TypedAgent[T, In], input: In, *, detach: bool = False, **options: Unpack[StartOptions]
    ) -> Later[Child[T]]: ...
    @overload
    def start(
        self, agent: TypedAgent[T, None], *, detach: bool = False, **options: Unpack[StartOptions]
    ) -> Later[Child[T]]: ...
    @overload
    def start(
        self, agent: str, input: Any = None, *, detach: bool = False, **options: Unpack[StartOptions]
    ) -> Later[Child[Any]]:
        """Start an agent or workflow as a child, and give its handle without waiting for its result.

        It is cancelled when this run ends, unless `detach` is true.
        """

    def step(self, key: str) -> "Context":
        """The same context, whose effect is known by this key whatever its name and arguments."""

    def sleep(self, duration: Duration | datetime) -> Later[None]:
        """Wait durably: for seconds or a `timedelta`, or until a `datetime` that has a time zone."""

    @overload
    def receive(self, name: str, type: type[T], *, timeout: Duration | None = None) -> Later[T]: ...
    @overload
    def receive(self, name: str, type: Any = ..., *, timeout: Duration | None = None) -> Later[Any]:
        """Wait for the next signal of that name and type, which `run.signal` sends, and give its value.

        Raises `TimeoutError` after `timeout`.
        """

    @overload
    def ask(self, question: str, *, to: str | None = None, timeout: Duration | None = None) -> Later[str]: ...
    @overload
    def ask(
        self, question: str, type: type[T], *, to: str | None = None, timeout: Duration | None = None
    ) -> Later[T]: ...
    @overload
    def ask(
        self, question: str, type: Any, *, to: str | None = None, timeout: Duration | None = None
    ) -> Later[Any]:
        """Ask a person, and give their answer as `type`, by default a string. `rt.answer` answers it.

        `to` is a caller's id or "role:NAME", and without it an owner must answer. Raises `TimeoutError` after
        `timeout`.
        """

    def publish(self, topic: str, payload: Any) -> Later[int]:
        """Start a run on every thread that follows the topic, and give their number."""

    def now(self) -> datetime:
        """The time in UTC, which is the same on replay. Use it in place of `datetime.now`."""

    def random(self) -> float:
        """A random number from 0 up to 1, which is the same on replay."""

    def uuid(self) -> UUID:
        """A new UUID, which is the same on replay."""

    def usage(self) -> Usage:
        """The model usage of this run, and of the children whose results it has had."""

    def patched(self, name: str) -> bool:
        """Whether to take a new branch of the code, so that a workflow can change while it has runs.

        False in a run that had passed this point before the call was added, and true in any other.
        """

    def restart(self, input: Any = None) -> NoReturn:
        """Begin again with the same id and inbox. Replay starts there."""
