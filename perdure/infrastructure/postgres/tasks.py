"""Boards in PostgreSQL."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from perdure.infrastructure.postgres.database import Pool
from perdure.kernel.core.identity import AgentId
from perdure.kernel.storage.tasks import Task, TaskStatus

_BOARD = "tenant = $1 AND agent = $2 AND thread = $3"


@dataclass
class PostgresTaskStore:
    _pool: Pool

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        sql = "SELECT perdure.add_task($1, $2, $3, $4, $5, $6, $7)"
        id: int | None = (await self._pool.rows(sql, *astuple(thread), run_id, key, title, limit))[0][0]
        return id

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        sql = f"""UPDATE perdure.tasks SET status = $5 FROM perdure.sync()
            WHERE {_BOARD} AND id = $4 RETURNING id"""
        return bool(await self._pool.rows(sql, *astuple(thread), id, status))

    async def board(self, thread: AgentId) -> Sequence[Task]:
        sql = f"SELECT id, title, status FROM perdure.tasks WHERE {_BOARD} ORDER BY id"
        rows = await self._pool.rows(sql, *astuple(thread))
        return [Task(id, title, TaskStatus(status)) for id, title, status in rows]
