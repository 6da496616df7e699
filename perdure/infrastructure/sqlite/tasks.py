"""Boards in the SQLite file."""

import sqlite3
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.core.identity import AgentId
from perdure.kernel.storage.tasks import Task, TaskStatus

_BOARD = "tenant = ? AND agent = ? AND thread = ?"
_TALLY = f"""SELECT max(id) FILTER (WHERE key = ?), count(*) FILTER (WHERE status IN ('todo', 'doing')),
    coalesce(max(id), 0) + 1 FROM tasks WHERE {_BOARD}"""


@dataclass
class SqliteTaskStore:
    _reader: Connection
    _writer: Connection

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        def add(db: sqlite3.Connection) -> int | None:
            [(same, open, id)] = db.execute(_TALLY, (key, *astuple(thread))).fetchall()
            if same or open >= limit:
                return int(same) if same else None
            row = (*astuple(thread), id, run_id, key, title)
            db.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, 'todo')", row)
            return int(id)

        return await self._writer.write(add)

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        sql, values = f"UPDATE tasks SET status = ? WHERE {_BOARD} AND id = ?", (status, *astuple(thread), id)
        return await self._writer.write(lambda db: db.execute(sql, values).rowcount > 0)

    async def board(self, thread: AgentId) -> Sequence[Task]:
        sql = f"SELECT id, title, status FROM tasks WHERE {_BOARD} ORDER BY id"
        rows = await self._reader.rows(sql, *astuple(thread))
        return [Task(id, title, TaskStatus(status)) for id, title, status in rows]
