"""What the runtime runs, and what it offers to the code that it runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

from perdure.kernel.agent.bounds import Budget
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import Caller
from perdure.kernel.core.options import whole

Output = TypeVar("Output", covariant=True)


class Context(Protocol):
    """A run's only way to the world. It has the fields of `RunMeta`."""

    @property
    def run_id(self) -> str: ...
    @property
    def tenant(self) -> str: ...
    @property
    def thread(self) -> str: ...
    @property
    def caller(self) -> Caller: ...
    @property
    def metadata(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """What the runtime must know of an agent before it runs it. `models` are names that must resolve."""

    output: Any = Any
    budget: Budget = field(default_factory=Budget)
    models: Sequence[str] = ()
    concurrency: int | None = None
    """The most of its runs that execute at once, over all workers and tenants."""

    def __post_init__(self) -> None:
        if self.concurrency is not None:
            whole(self.concurrency, "concurrency", 1, 10**9, ConfigError)


@runtime_checkable
class AgentProtocol(Protocol[Output]):
    @property
    def name(self) -> str: ...

    @property
    def profile(self) -> Profile: ...

    def admit(self, input: Any) -> Any:
        """The input as `run` takes it. Raises `InvalidInput`."""

    async def run(self, ctx: Context, input: Any) -> Output:
        """The run's body. It is replayed, so it must do everything through `ctx`."""
