"""Marks a file that was copied to PostgreSQL. Two live copies of one run would both perform its effects."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from perdure.kernel.core.errors import ConfigError

_TABLE = "perdure_copied"


class Mark(NamedTuple):
    """The database that the file was copied to."""

    label: str
    identity: str

    def refusal(self, path: Path) -> ConfigError:
        return ConfigError(
            f"{path} was copied to {self.label}, so use that database. If `perdure copy` was cut short, "
            "run it again. To go back to the file, which repeats whatever the copy has done since, stop "
            f"using the copy and run this SQL in the file: DROP TABLE {_TABLE};"
        )


def mark_of(db: sqlite3.Connection) -> Mark | None:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [_TABLE]).fetchall():
        return None
    return Mark(*db.execute(f"SELECT label, identity FROM {_TABLE}").fetchall()[0])


def mark_copied(db: sqlite3.Connection, mark: Mark) -> None:
    """Mark the file as copied. This is one statement, so the table is never there without its row."""
    db.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} AS SELECT ? AS label, ? AS identity", mark)


def refuse_if_copied(db: sqlite3.Connection, path: Path) -> None:
    if mark := mark_of(db):
        raise mark.refusal(path)


def holds_uncopied_runs(path: Path) -> bool:
    """Whether the file has runs and no mark. False too if it is missing, busy or not ours.

    The answer only decides a warning, so this hardly waits for a lock.
    """
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0.1, uri=True)) as db,
    ):
        return not mark_of(db) and bool(db.execute("SELECT 1 FROM runs LIMIT 1").fetchall())
    return False
