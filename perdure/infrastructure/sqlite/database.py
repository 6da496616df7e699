"""The SQLite file: opening it, checking that it is ours, migrating it, and using it from threads.

Any number of processes may open the file at once. Invariants:

- A write takes the file's write lock before it reads (`BEGIN IMMEDIATE`). So two processes cannot both see a
  run as unclaimed, or a migration as pending, and both act on that.
- A commit is on the disk before it returns, because a tool may be called on the strength of it.
- A file that is not Perdure's is never changed.
- Routine checkpoints are made under the write lock. SQLite's own are not, and in most versions one that meets
  another connection's write can lose a commit (the WAL-reset bug).
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from perdure.infrastructure.sqlite.copied_marker import refuse_if_copied
from perdure.infrastructure.sqlite.forking import KeptConnection, refuse_if_inherited
from perdure.infrastructure.storage import migrations, sealing
from perdure.kernel.core.errors import ConfigError, StorageFull, Unavailable
from perdure.kernel.runtime.erasure import tombstone

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"Perd")
"""Stored in the file's header, to tell a Perdure database from any other."""
BUSY_SECONDS = 10
"""How long to wait for another process's write. Ours take milliseconds, so a longer one is reported."""
WAL_BYTES = 4 * 1024 * 1024
"""A write-ahead log that has grown past this is checkpointed. It is about SQLite's own threshold."""
_PACKAGE = "perdure.infrastructure.sqlite"


@contextmanager
def translated(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into Perdure's, which say whether to retry and how to mend the cause."""
    try:
        yield
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the low byte is the primary code
        if str(error) == sealing.REFUSAL:
            raise sealing.refusal() from None
        if code == sqlite3.SQLITE_FULL:
            raise StorageFull(
                f"The disk that holds {path} is full. Free some space; nothing is lost."
            ) from None
        if code == sqlite3.SQLITE_IOERR:
            raise Unavailable(
                f"{path} cannot be written ({error}). Check the disk, its free space and your quota."
            ) from None
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
            raise Unavailable(f"{path} is locked. End the other program's transaction.") from None
        if code == sqlite3.SQLITE_NOTADB:
            raise _not_ours(path) from None
        if code == sqlite3.SQLITE_CORRUPT:
            raise ConfigError(f"{path} is damaged ({error}). Restore it from a backup.") from None
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            raise _unwritable(path, error) from None
        raise


def _not_ours(path: Path) -> ConfigError:
    return ConfigError(f"{path} is not a Perdure database, and was not changed. Name a new file in the URL.")


def _unwritable(path: Path, error: Exception) -> ConfigError:
    return ConfigError(f"{path} cannot be opened ({error}). Name a file in a folder that you can write to.")


def connect(path: Path) -> sqlite3.Connection:
    refuse_if_inherited(path)
    db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        db.execute("PRAGMA wal_autocheckpoint = 0")
        # The file is cut back when the log starts again, so its size shows when a checkpoint is due.
        db.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        refuse_if_copied(db, path)
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def _checkpoint(db: sqlite3.Connection, path: Path) -> None:
    """Copy the log into the file. That cannot be done in a transaction, so `db` only holds the lock."""
    with closing(connect(path)) as other, transaction(db):
        other.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def _pending(db: sqlite3.Connection, path: Path) -> list[tuple[int, str]]:
    owner, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or version or tables):
        raise _not_ours(path)
    return migrations.pending(_PACKAGE, version, str(path))


def _sql(pending: list[tuple[int, str]]) -> list[str]:
    mark = f"PRAGMA application_id = {APPLICATION_ID};"
    return [f"{script}\n{mark}\nPRAGMA user_version = {version};\n" for version, script in pending]


def pending_sql(path: Path) -> list[str]:
    if not path.exists():
        return _sql(migrations.pending(_PACKAGE, 0, str(path)))
    refuse_if_inherited(path)
    # Closing a connection that may write would fold the log into a file that may not be ours.
    read_only = f"{path.as_uri()}?mode=ro"
    with translated(path), closing(sqlite3.connect(read_only, timeout=BUSY_SECONDS, uri=True)) as db:
        refuse_if_copied(db, path)
        return _sql(_pending(db, path))


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    if not _pending(db, path):
        return
    _use_wal(db)
    with transaction(db):
        # `executescript` would commit first, so the statements go one by one.
        statement = ""
        for line in "".join(_sql(_pending(db, path))).splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                db.execute(statement)
                statement = ""


def digest_tombstones(db: sqlite3.Connection) -> None:
    """Replace the plain ids of erased runs with digests: the part of migration 2 that SQL cannot do.

    This runs at every opening, because an operator may have applied the migration's SQL by hand.
    """
    exists = "SELECT 1 FROM sqlite_master WHERE name = 'plain_tombstones'"
    if not db.execute(exists).fetchall():
        return
    with transaction(db):
        if db.execute(exists).fetchall():  # another process may have been first
            db.create_function("tombstone", 2, tombstone)
            db.execute(
                "INSERT INTO tombstones SELECT tenant, tombstone(tenant, run_id) FROM plain_tombstones"
            )
            db.execute("DROP TABLE plain_tombstones")


def _use_wal(db: sqlite3.Connection) -> None:
    # SQLite does not wait for this lock as it does for the others.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def prepare(path: Path) -> None:
    """Create the file, or bring it up to date."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
    except OSError as error:
        raise _unwritable(path, error) from None
    # SQLite takes a file of one byte for an empty database, and would overwrite it.
    if path.is_file() and path.stat().st_size == 1:
        raise _not_ours(path)
    if Path(f"{path}-wal").exists():
        pending_sql(path)  # checks, read-only, that the file is ours before anything folds its log in
    with translated(path), closing(connect(path)) as db:
        _migrate(db, path)
        digest_tombstones(db)
        _use_wal(db)


class Connection:
    """One connection with a thread of its own, so that the event loop never waits for the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._wal = f"{os.path.realpath(path)}-wal"
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="perdure-sqlite")
        self._db = KeptConnection(path, connect)

    def _call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with translated(self._path):
            return self._db.use(work)

    def apart(self, work: Callable[[Path], T]) -> T:
        """Do blocking work that opens the file for itself. A fork waits for it, as for any other."""
        with self._db.in_use:
            return work(self._path)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._call, work)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def atomic(db: sqlite3.Connection) -> T:
            with transaction(db):
                result = work(db)
            with suppress(sqlite3.Error, OSError):  # the write stands, and the next one tries again
                if os.stat(self._wal).st_size > WAL_BYTES:
                    _checkpoint(db, self._path)
            return result

        return await self.read(atomic)

    async def rows(self, sql: str, *parameters: Any) -> Sequence[Any]:
        return await self.read(lambda db: db.execute(sql, parameters).fetchall())

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._db.close))
        self._thread.shutdown(wait=False)
