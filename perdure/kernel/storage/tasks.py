"""An agent's to-do board."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from perdure.kernel.core.identity import AgentId


# A docstring here would be sent to models, in the schema of the tool `tasks_update`.
class TaskStatus(StrEnum):
    TODO = "todo"
    DOING = "doing"
    DONE = "done"
    CANCELLED = "cancelled"

    @property
    def open(self) -> bool:
        """Whether the task is still to do, or being done."""
        return self in (TaskStatus.TODO, TaskStatus.DOING)


@dataclass(frozen=True, slots=True)
class Task:
    """An item on a thread's to-do board."""

    id: int
    title: str
    status: TaskStatus = TaskStatus.TODO


class TaskStore(Protocol):
    """A board for each thread. `Backend.erase` takes a task with the run that added it."""

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        """Gives the task's id, which counts from 1 on each board. The same `key` again gives the same id.

        Gives None, and adds nothing, if `limit` tasks are open.
        """

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        """Set a task's status. Returns whether the board has that task."""

    async def board(self, thread: AgentId) -> Sequence[Task]:
        """The thread's tasks, in the order of their ids."""
