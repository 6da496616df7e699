"""A workflow that does work for one agent, with that agent's tools."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from datetime import datetime
from typing import Any, Protocol, TypeVar

from perdure.agents.signature import portable
from perdure.agents.workflow import Workflow

T = TypeVar("T")


class Deputy(Workflow[Any]):
    """Its body is given a `DeputyContext`. Only the model of its `principal` can start it."""

    principal = ""

    def serving(self, agent: str) -> "Deputy":
        """A copy with a name of its own, so that only a worker that has the agent claims its runs."""
        bound = copy(self)
        bound.name, bound.principal = portable(f"{agent}-{self.name}"), agent
        return bound


class DeputyContext(Protocol):
    def now(self) -> datetime: ...

    def random(self) -> float: ...

    def tool_names(self) -> Sequence[str]:
        """Those of the principal, hidden or not."""

    def use(self, name: str, arguments: Mapping[str, Any]) -> Awaitable[Any]:
        """Call a tool as the principal would. The result is plain JSON data."""

    def compute(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Await work that changes nothing on the worker's own loop, and record what it gives."""
