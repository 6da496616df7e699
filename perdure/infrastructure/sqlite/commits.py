"""A batch of commits, inside the caller's transaction."""

import sqlite3
from collections.abc import Sequence

from perdure.infrastructure import appends
from perdure.infrastructure.sqlite.tables import SqliteTables
from perdure.infrastructure.storage import rules
from perdure.infrastructure.storage.rows import SPEND_COLUMNS, spend_values
from perdure.kernel.runtime.commit import Commit, Outcome, Verdict
from perdure.kernel.runtime.records import Spend

_FENCE_HOLDS = """SELECT mail FROM runs
    WHERE tenant = ? AND id = ? AND epoch = ? AND seq = ? AND last_commit != ?"""
_MOVE_ON = f"""UPDATE runs SET last_commit = ?, updated_at = ?, seq = ?,
    {", ".join(f"{name} = {name} + ?" for name in SPEND_COLUMNS)} WHERE tenant = ? AND id = ?"""
_NOTHING = Spend()


def apply(db: sqlite3.Connection, commits: Sequence[Commit]) -> list[Verdict]:
    touched, rows = appends.touches(commits), SqliteTables(db)
    return [
        (appends.routine(each, touched) == "appends" and _append(db, rows, each)) or rules.apply(rows, each)
        for each in commits
    ]


def _append(db: sqlite3.Connection, rows: SqliteTables, commit: Commit) -> Verdict | None:
    """What `rules.apply` would do, without making a record of the run. None if its fence does not hold."""
    assert commit.fence
    run = commit.tenant, commit.run_id
    found = db.execute(_FENCE_HOLDS, (*run, commit.fence.epoch, commit.fence.seq, commit.id)).fetchall()
    if not found:
        return None
    db.execute(
        _MOVE_ON, (commit.id, commit.at, commit.events[-1].seq, *spend_values(commit.spend or _NOTHING), *run)
    )
    rows.log(*run, commit.events)
    return Verdict(Outcome.APPLIED, found[0][0])
