"""A workflow that does work for one agent, with that agent's tools."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from datetime import datetime
from typing import Any, Protocol, TypeVar

from perdure.agents.signature import portable
from perdure.agents.workflow import Workflow

T = TypeVar("T")


class ScriptWorkflow(Workflow[Any]):
    """Runs the scripts that a model writes. Its context is a `ScriptTools`. Only `owner_agent` starts it."""

    owner_agent = ""

    def serving(self, agent: str) -> "ScriptWorkflow":
        """A copy with a name of its own, so that only a worker that has the agent claims its runs."""
        bound = copy(self)
        bound.name, bound.owner_agent = portable(f"{agent}-{self.name}"), agent
        return bound


class ScriptTools(Protocol):
    def now(self) -> datetime: ...

    def random(self) -> float: ...

    def tool_names(self) -> Sequence[str]:
        """Those of the owning agent, hidden or not."""

    def use(self, name: str, arguments: Mapping[str, Any]) -> Awaitable[Any]:
        """Call a tool as the owning agent would. The result is plain JSON data."""

    def compute(self, work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Await work that changes nothing on the worker's own loop, and record what it gives."""
