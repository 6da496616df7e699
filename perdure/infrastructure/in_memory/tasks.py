"""Boards in dictionaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perdure.infrastructure.in_memory.sealing import InMemorySealing
from perdure.kernel.core.identity import AgentId
from perdure.kernel.storage.tasks import Task, TaskStatus


@dataclass
class _Row:
    run_id: str
    key: str
    task: Task


class InMemoryTaskStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._boards: dict[AgentId, dict[int, _Row]] = {}
        self._threads: dict[tuple[str, str], AgentId] = {}

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        self._sealing.admit([title])
        board = self._boards.setdefault(thread, {})
        if same := [id for id, row in board.items() if row.key == key]:
            return same[0]
        if sum(row.task.status.open for row in board.values()) >= limit:
            return None
        id = max(board, default=0) + 1
        board[id] = _Row(run_id, key, Task(id, title))
        self._threads[thread.tenant, run_id] = thread
        return id

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        if row := self._boards.get(thread, {}).get(id):
            row.task = replace(row.task, status=status)
        return row is not None

    async def board(self, thread: AgentId) -> Sequence[Task]:
        return [row.task for row in self._boards.get(thread, {}).values()]

    def erase(self, tenant: str, run_ids: Sequence[str]) -> None:
        erased = set(run_ids)
        for thread in {each for run_id in erased if (each := self._threads.pop((tenant, run_id), None))}:
            board = self._boards.pop(thread)
            if kept := {id: row for id, row in board.items() if row.run_id not in erased}:
                self._boards[thread] = kept
