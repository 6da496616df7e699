"""The code of a guest's tool or callback, which is recorded as one piece.

Such code may run another agent. That agent's model calls are charged to the run. Its tools are refused, as
they would meet no policy or approval, and a second attempt would repeat them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.usage import Usage


@dataclass
class RecordedWork:
    name: str
    strict: bool
    used: list[Usage] = field(default_factory=list)
    """What its model calls have used. It is charged at the end, since a tool's thread may add to it."""

    def check_inner_tool(self, tool: str) -> None:
        """Call this before an agent that runs inside the work may use a tool."""
        if self.strict:
            raise ConfigError(
                f"{self.name} runs an agent whose tool {tool} would not be recorded, and would meet no "
                "policy or approval. Make that agent durable and call both from a workflow, or give "
                "durable() strict=False."
            )


RECORDED_WORK: ContextVar[RecordedWork | None] = ContextVar("perdure_recorded_work", default=None)


@contextmanager
def recorded_work(name: str, strict: bool, charge: Callable[[Usage], object]) -> Iterator[None]:
    work = RecordedWork(name, strict)
    token = RECORDED_WORK.set(work)
    try:
        yield
    finally:
        if RECORDED_WORK.get() is work:  # a coroutine may be closed from another task
            RECORDED_WORK.reset(token)
        for usage in work.used:
            charge(usage)
