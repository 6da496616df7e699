"""Counters in the SQLite file."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from perdure.infrastructure.counters import SWEEP, Counter, charged
from perdure.infrastructure.sqlite.database import Connection
from perdure.kernel.runtime.meter import Backlog, Charge, Excess

_UNFINISHED = """runs INDEXED BY runs_unfinished
    WHERE status IN ('queued', 'running', 'waiting', 'blocked') AND tenant = ?"""
_UNREAD = "inbox INDEXED BY inbox_unread WHERE data IS NOT NULL AND tenant = ? AND run_id = ?"
_SWEEP = """DELETE FROM counters
    WHERE (tenant, key) IN (SELECT tenant, key FROM counters WHERE expires <= ? LIMIT ?)"""


@dataclass
class SqliteMeter:
    _reader: Connection
    _writer: Connection

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        def apply(db: sqlite3.Connection) -> Excess | None:
            after = charged(charges, partial(_live, db, now, tenant), partial(_length, db, tenant))
            if isinstance(after, Excess):
                return after
            for key, counter in after.items():
                if counter.total > 0:
                    db.execute("REPLACE INTO counters VALUES (?, ?, ?, ?)", (tenant, key, *counter))
                else:
                    db.execute("DELETE FROM counters WHERE tenant = ? AND key = ?", (tenant, key))
            db.execute(_SWEEP, (now, SWEEP))
            return None

        return await self._writer.write(apply)

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        return await self._reader.read(
            lambda db: [counter.total if (counter := _live(db, now, tenant, key)) else 0 for key in keys]
        )

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        return await self._reader.read(lambda db: _length(db, tenant, backlog, limit))


def _live(db: sqlite3.Connection, now: float, tenant: str, key: str) -> Counter | None:
    sql = "SELECT total, expires FROM counters WHERE tenant = ? AND key = ? AND expires > ?"
    rows = db.execute(sql, (tenant, key, now)).fetchall()
    return Counter(*rows[0]) if rows else None


def _length(db: sqlite3.Connection, tenant: str, backlog: Backlog, limit: int) -> int:
    rows, values = _UNFINISHED, list[str | None]()
    if backlog.run_id is not None:
        subjects = " OR ".join(["0", *("instr(subject, ?) = 1" for _ in backlog.prefixes)])
        rows, values = f"{_UNREAD} AND ({subjects})", [backlog.run_id, *backlog.prefixes]
    elif backlog.thread is not None:
        rows, values = f"{rows} AND agent = ? AND thread = ?", [backlog.agent, backlog.thread]
    sql = f"SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT ?)"
    return int(db.execute(sql, (tenant, *values, limit)).fetchall()[0][0])
