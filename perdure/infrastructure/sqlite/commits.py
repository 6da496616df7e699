"""Applies a batch of commits, inside the caller's transaction.

A commit that only appends events skips `rules.apply`, which would build the run's record twice. That saves
about a tenth of the instructions of an agent's step. `tests/backends/test_differential.py` holds the shortcut
to the same answers as the rules.
"""

import sqlite3
from collections.abc import Sequence

from perdure.infrastructure.sqlite.tables import SqliteTables
from perdure.infrastructure.storage import rules
from perdure.infrastructure.storage.fast_paths import fast_path_for, touched_runs
from perdure.infrastructure.storage.rows import SPEND_COLUMNS, spend_values
from perdure.kernel.runtime.commit import Commit, Outcome, Verdict
from perdure.kernel.runtime.records import Spend

_FENCE_HOLDS = """SELECT mail FROM runs
    WHERE tenant = ? AND id = ? AND epoch = ? AND seq = ? AND last_commit != ?"""
_ADVANCE = f"""UPDATE runs SET last_commit = ?, updated_at = ?, seq = ?,
    {", ".join(f"{name} = {name} + ?" for name in SPEND_COLUMNS)} WHERE tenant = ? AND id = ?"""
_NOTHING = Spend()


def apply(db: sqlite3.Connection, commits: Sequence[Commit]) -> list[Verdict]:
    touched = touched_runs(commits)
    rows = SqliteTables(db)
    verdicts = []
    for commit in commits:
        verdict = _append(db, rows, commit) if fast_path_for(commit, touched) == "appends" else None
        verdicts.append(verdict or rules.apply(rows, commit))
    return verdicts


def _append(db: sqlite3.Connection, rows: SqliteTables, commit: Commit) -> Verdict | None:
    """What `rules.apply` would do, without making a record of the run. None if its fence does not hold."""
    assert commit.fence
    run = commit.tenant, commit.run_id
    found = db.execute(_FENCE_HOLDS, (*run, commit.fence.epoch, commit.fence.seq, commit.id)).fetchall()
    if not found:
        return None
    db.execute(
        _ADVANCE, (commit.id, commit.at, commit.events[-1].seq, *spend_values(commit.spend or _NOTHING), *run)
    )
    rows.log(*run, commit.events)
    for slip in commit.shared:
        rows.share(commit.run_id, slip)
    return Verdict(Outcome.APPLIED, found[0][0])
