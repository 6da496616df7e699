"""Table operations as SQL, inside the caller's transaction."""

import sqlite3
from collections.abc import Sequence, Set
from contextlib import closing
from dataclasses import astuple, fields
from typing import Any

from perdure.infrastructure.storage.links import BUDGET, SHARED, Link, shared_name, shared_place
from perdure.infrastructure.storage.rows import SPEND_COLUMNS, entry, run_record, spend_values
from perdure.infrastructure.storage.rules import may_take
from perdure.kernel.core.identity import AgentId
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Claim
from perdure.kernel.runtime.erasure import tombstone
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import RequestRecord, RunRecord
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.history import Entry

INTO_SLIPS = "INTO slips (tenant, shelf, key, stamp, data, due) VALUES (?, ?, ?, ?, ?, ?)"
_THREAD = "tenant = ? AND agent = ? AND thread = ?"


def path_of(lineage: Sequence[str]) -> str:
    """A lineage as one string, with a newline after each id, so that a tree is a range of an index."""
    return "".join(f"{run_id}\n" for run_id in lineage)


def span_of(lineage: Sequence[str]) -> tuple[str, str]:
    """The bounds of the paths that begin with this one.

    The upper bound ends in the character after the newline. No id has a control character, so none is
    between.
    """
    return path_of(lineage), path_of(lineage)[:-1] + "\v"


def lineage_of(path: str) -> tuple[str, ...]:
    return tuple(path.split("\n")[:-1])


def _columns(values: dict[str, Any]) -> dict[str, Any]:
    columns = dict(values)
    if "spend" in columns:
        columns.update(zip(SPEND_COLUMNS, spend_values(columns.pop("spend")), strict=True))
    for name in columns.keys() & {"lineage", "passed_by"}:
        columns[name] = path_of(columns[name])
    return columns


class SqliteTables:
    """The `Tables` of `storage/rules.py`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def runs(self, where: str, *parameters: Any) -> list[RunRecord]:
        rows = self._db.execute(f"SELECT * FROM runs {where}", parameters)
        return [run_record(row, lineage_of) for row in rows]

    def _value(self, sql: str, *parameters: Any) -> Any:
        rows = self._db.execute(sql, parameters).fetchall()
        return rows[0][0] if rows else None

    def run(self, tenant: str, run_id: str) -> RunRecord | None:
        return next(iter(self.runs("WHERE tenant = ? AND id = ?", tenant, run_id)), None)

    def insert(self, run: RunRecord) -> None:
        columns = _columns({field.name: getattr(run, field.name) for field in fields(run)})
        marks = ", ".join("?" * len(columns))
        self._db.execute(f"INSERT INTO runs ({', '.join(columns)}) VALUES ({marks})", [*columns.values()])

    def update(self, run: RunRecord, **changes: Any) -> RunRecord:
        columns = _columns(changes)
        # By `revision`, a trigger tells this from a write of the first release, which it refuses.
        self._db.execute(
            f"UPDATE runs SET {' = ?, '.join(columns)} = ?, revision = revision + 1 "
            "WHERE tenant = ? AND id = ?",
            [*columns.values(), run.tenant, run.id],
        )
        return run.changed(**changes)

    def append(self, run: RunRecord, entries: Sequence[Entry]) -> None:
        self.log(run.tenant, run.id, entries)

    def log(self, tenant: str, run_id: str, entries: Sequence[Entry]) -> None:
        # OR FAIL leaves undoing to the transaction. In a sealed file, that saves a journal for each row.
        self._db.executemany(
            "INSERT OR FAIL INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            [(tenant, run_id, e.seq, e.kind, e.at, e.data, e.spoken, e.link) for e in entries],
        )

    def event(self, run: RunRecord, seq: int) -> Entry:
        sql = """SELECT seq, kind, at, data, spoken, link FROM events
            WHERE tenant = ? AND run_id = ? AND seq = ?"""
        return entry(self._db.execute(sql, (run.tenant, run.id, seq)).fetchall()[0])

    def last_turn(self, thread: AgentId) -> int:
        sql = f"SELECT max(turn) FROM runs INDEXED BY runs_by_turn WHERE {_THREAD}"
        return self._value(sql, thread.tenant, thread.name, thread.key) or 0

    def first_unfinished(self, thread: AgentId) -> RunRecord | None:
        where = f"""INDEXED BY runs_unfinished WHERE {_THREAD} AND turn > 0
            AND status IN ('queued', 'running', 'waiting', 'blocked') ORDER BY turn LIMIT 1"""
        return next(iter(self.runs(where, thread.tenant, thread.name, thread.key)), None)

    def delivered(self, run: RunRecord, message_id: str) -> bool:
        sql = f"SELECT 1 FROM inbox WHERE {_THREAD} AND id = ?"
        return bool(self._value(sql, run.tenant, run.agent, run.thread, message_id))

    def deliver(self, run: RunRecord, message: Message, number: int) -> None:
        address = run.tenant, run.agent, run.thread
        self._db.execute(
            "INSERT INTO inbox VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*address, message.id, run.id, message.subject, message.data, message.at, number),
        )

    def consume(self, run: RunRecord, message_ids: Sequence[str]) -> None:
        self._db.executemany(
            f"UPDATE inbox SET data = NULL WHERE {_THREAD} AND id = ? AND run_id = ?",
            [(run.tenant, run.agent, run.thread, message_id, run.id) for message_id in message_ids],
        )

    def subjects(self, run: RunRecord, after: int) -> list[str]:
        sql = "SELECT subject FROM inbox WHERE tenant = ? AND run_id = ? AND number > ? AND data IS NOT NULL"
        return [subject for (subject,) in self._db.execute(sql, (run.tenant, run.id, after))]

    def is_open(self, tenant: str, request_id: str) -> bool:
        sql = "SELECT outcome IS NULL FROM requests WHERE tenant = ? AND id = ?"
        return bool(self._value(sql, tenant, request_id))

    def open(self, tenant: str, request: RequestRecord) -> None:
        self._db.execute(
            "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING",
            (
                tenant,
                request.id,
                path_of(request.lineage),
                request.kind,
                request.to,
                request.opened_at,
                request.data,
            ),
        )

    def close(self, tenant: str, request_id: str, outcome: bytes) -> None:
        sql = "UPDATE requests SET outcome = ? WHERE tenant = ? AND id = ? AND outcome IS NULL"
        self._db.execute(sql, (outcome, tenant, request_id))

    def keep(self, notice: Notice) -> None:
        sql = "INSERT INTO notices VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        self._db.execute(sql, astuple(notice))

    def due(self, now: float, limit: int) -> Sequence[RunRecord]:
        where = "INDEXED BY runs_timed WHERE wake_at <= ? ORDER BY wake_at, tenant, id LIMIT ?"
        return self.runs(where, now, limit)

    def due_of(self, tenant: str, now: float, limit: int) -> Sequence[RunRecord]:
        where = (
            "INDEXED BY runs_timed_by_tenant WHERE tenant = ? AND wake_at <= ? ORDER BY wake_at, id LIMIT ?"
        )
        return self.runs(where, tenant, now, limit)

    def next_timer(self, after_tenant: str) -> tuple[str, float] | None:
        sql = """SELECT tenant, wake_at FROM runs INDEXED BY runs_timed_by_tenant
            WHERE tenant > ? AND wake_at IS NOT NULL ORDER BY tenant, wake_at LIMIT 1"""
        return next(iter(self._db.execute(sql, [after_tenant]).fetchall()), None)

    def next_ready(self, agent: str, after_tenant: str, claim: Claim) -> RunRecord | None:
        sql = """SELECT * FROM runs INDEXED BY runs_ready
            WHERE agent = ? AND tenant > ? AND rank IS NOT NULL AND format <= ? ORDER BY tenant, rank, id"""
        with closing(self._db.execute(sql, (agent, after_tenant, claim.format))) as rows:
            for row in rows:
                if may_take(claim, row[0], row[3], lineage_of(row[30])):
                    return run_record(row, lineage_of)
        return None

    def running(self, agent: str) -> int:
        sql = "SELECT count(*) FROM runs INDEXED BY runs_leased WHERE status = 'running' AND agent = ?"
        return int(self._value(sql, agent))

    def held(self, worker: str) -> Sequence[RunRecord]:
        return self.runs("INDEXED BY runs_leased WHERE status = 'running' AND worker = ?", worker)

    def awaiting_start(self) -> Sequence[RunRecord]:
        return self.runs("WHERE wake_on_start")

    def passed_on(self, agent: str) -> Sequence[RunRecord]:
        where = "INDEXED BY runs_passed_on WHERE agent = ? AND rank IS NOT NULL AND passed_by != ''"
        return self.runs(where, agent)

    def trees(self, thread: AgentId) -> Sequence[RunRecord]:
        own = self.runs(f"INDEXED BY runs_by_turn WHERE {_THREAD}", thread.tenant, thread.name, thread.key)
        beneath = """INDEXED BY runs_by_tree
            WHERE tenant = ? AND lineage > ? AND lineage < ? AND lineage != id || char(10)"""
        children = [child for run in own for child in self.runs(beneath, run.tenant, *span_of((run.id,)))]
        return list({run.id: run for run in own + children}.values())

    def has_open_request(self, run: RunRecord) -> bool:
        sql = """SELECT 1 FROM requests INDEXED BY requests_by_tree
            WHERE tenant = ? AND lineage = ? AND outcome IS NULL"""
        return bool(self._value(sql, run.tenant, path_of(run.lineage)))

    def link(self, run: RunRecord, links: Sequence[Link]) -> None:
        rows = [(run.tenant, run.id, *link, run.created_at) for link in links]
        self._db.executemany("INSERT OR IGNORE INTO run_links VALUES (?, ?, ?, ?, ?)", rows)

    def charged_to(self, run: RunRecord) -> Sequence[RunRecord]:
        where = """WHERE tenant = ? AND id IN (SELECT run_id FROM run_links INDEXED BY run_links_by_name
            WHERE tenant = ? AND kind = ? AND name = ?)"""
        return self.runs(where, run.tenant, run.tenant, BUDGET, run.id)

    def share(self, run_id: str, slip: Slip) -> None:
        link = slip.tenant, run_id, SHARED, shared_name(slip)
        self._db.execute("INSERT OR IGNORE INTO run_links VALUES (?, ?, ?, ?, 0)", link)
        row = slip.tenant, slip.shelf, slip.key, slip.stamp, slip.data, None
        self._db.execute(f"INSERT OR IGNORE {INTO_SLIPS}", row)

    def shared_by(self, run: RunRecord) -> list[str]:
        sql = "SELECT name FROM run_links WHERE tenant = ? AND run_id = ? AND kind = ?"
        return [name for (name,) in self._db.execute(sql, (run.tenant, run.id, SHARED))]

    def drop_unless_shared(self, tenant: str, name: str) -> None:
        sql = """SELECT 1 FROM run_links INDEXED BY run_links_by_name
            WHERE tenant = ? AND kind = ? AND name = ? LIMIT 1"""
        if not self._value(sql, tenant, SHARED, name):
            place = tenant, *shared_place(name)
            self._db.execute("DELETE FROM slips WHERE tenant = ? AND shelf = ? AND key = ?", place)

    def erase(self, run: RunRecord) -> None:
        key = (run.tenant, run.id)
        execute = self._db.execute
        execute("DELETE FROM runs WHERE tenant = ? AND id = ?", key)
        for table in ("events", "blobs", "run_links"):
            execute(f"DELETE FROM {table} WHERE tenant = ? AND run_id = ?", key)
        execute("DELETE FROM requests WHERE tenant = ? AND lineage = ?", (run.tenant, path_of(run.lineage)))

    def erase_messages(self, thread: AgentId, run_ids: Set[str]) -> Sequence[tuple[str, str]]:
        # No index finds a run's consumed messages, so the thread's are read, once for all its runs.
        sql = f"SELECT rowid, run_id, id, subject FROM inbox WHERE {_THREAD}"
        rows = self._db.execute(sql, (thread.tenant, thread.name, thread.key))
        to_erase = [(rowid, id, subject) for rowid, run_id, id, subject in rows if run_id in run_ids]
        self._db.executemany("DELETE FROM inbox WHERE rowid = ?", [(rowid,) for rowid, _, _ in to_erase])
        return [(id, subject) for _, id, subject in to_erase]

    def add_tombstones(self, tenant: str, ids: Sequence[str]) -> None:
        rows = [(tenant, tombstone(tenant, id)) for id in ids]
        self._db.executemany("INSERT OR IGNORE INTO tombstones VALUES (?, ?)", rows)

    def has_tombstone(self, tenant: str, run_id: str) -> bool:
        sql = "SELECT 1 FROM tombstones WHERE tenant = ? AND digest = ?"
        return bool(self._value(sql, tenant, tombstone(tenant, run_id)))
