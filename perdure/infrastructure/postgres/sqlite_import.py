"""A whole SQLite file into an empty PostgreSQL database.

The file is locked throughout, and marked just before PostgreSQL commits. So a crash leaves either the
file usable, or the copy, or neither until the command is run again, but never both.
"""

import sqlite3
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import asyncpg

from perdure.infrastructure.postgres import schema
from perdure.infrastructure.postgres.database import Connection, Database
from perdure.infrastructure.postgres.vectors import PgVectorStore
from perdure.infrastructure.sqlite import copied_marker
from perdure.infrastructure.sqlite.database import APPLICATION_ID, digest_tombstones, translated
from perdure.infrastructure.sqlite.tables import lineage_of
from perdure.infrastructure.storage import migrations
from perdure.kernel.core.errors import ConfigError, Conflict, Unavailable

TABLES = (
    *("runs", "events", "inbox", "requests", "blobs", "tombstones", "follows", "slips"),
    *("run_links", "counters", "tasks", "edges", "passages", "postings", "vectors"),
    *("notices", "totals"),
)
"""The tables to copy. `workers` is left out, so that runs which were running are taken over at once."""

_ONLY_IN_SQLITE = {("runs", "revision"), ("slips", "format")}
"""The columns that shut the first release out, which PostgreSQL does by other means."""

_FLOAT_BYTES = 4
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "boolean": bool,
    "text[]": lineage_of,
    "real[]": lambda packed: struct.unpack(f"<{len(packed) // _FLOAT_BYTES}f", packed),
}
_TYPES = """SELECT attname, atttypid::regtype::text FROM pg_attribute
    WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped"""
_BEGIN = f"""SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL lock_timeout = '10s'; SELECT perdure.sync();
    LOCK {", ".join(f"perdure.{table}" for table in TABLES)}"""


async def copy(path: Path, url: str, *, migrate: bool) -> dict[str, int]:
    """Copy the file's rows, and mark it as copied. Returns the number of rows of each table."""
    target = Database(url)
    with _locked(path) as source:
        connection = await target.connect()
        try:
            with target.translated():
                await schema.check_server(target, connection)
                identity = await _identity(target, connection)
                # A database that was cloned from another has its identity, so the address counts too.
                if (earlier := copied_marker.mark_of(source)) and earlier != (target.url.label, identity):
                    raise earlier.refusal(path)
                if identity is None:
                    if not migrate:
                        raise migrations.behind(target.url.label)
                    await schema.migrate(target, connection)
                    identity = await connection.fetchval("SELECT identity FROM perdure.meta")
                await _check_unused(target, connection, path, marked=bool(earlier))
                await _index_vectors(source, target)
                async with connection.transaction(isolation="read_committed"):
                    await connection.execute(_BEGIN)
                    # Only under the locks does the answer stay true.
                    await _check_unused(target, connection, path, marked=bool(earlier))
                    counts = {table: await _copy_table(source, connection, table) for table in TABLES}
                    await connection.execute("SELECT perdure.guard()")  # a sealed file makes a sealed copy
                    copied_marker.mark_copied(source, copied_marker.Mark(target.url.label, identity))
                return counts
        except Unavailable as error:
            raise type(error)(f"{error} Then run this command again.") from None
        finally:
            connection.terminate()


@contextmanager
def _locked(path: Path) -> Iterator[sqlite3.Connection]:
    with translated(path):
        _check_source(path)
        with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as db:
            # Every open connection keeps this lock from being taken, a client's as well as a worker's.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            try:
                db.executescript("BEGIN EXCLUSIVE; COMMIT")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                raise Conflict(
                    f"{path} is in use. Stop the workers, servers and other programs that have it open."
                ) from None
            db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
            digest_tombstones(db)
            yield db


def _check_source(path: Path) -> None:
    owner = 0
    version = 0
    if path.is_file():
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            try:
                [(owner, version)] = db.execute("SELECT * FROM pragma_application_id, pragma_user_version")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                    raise
    if owner != APPLICATION_ID:
        raise ConfigError(f"There is no Perdure database at {path}. Give the URL that your workers used.")
    if migrations.pending("perdure.infrastructure.sqlite", version, str(path)):
        raise _older(str(path))


def _older(database: str) -> ConfigError:
    return ConfigError(f"{database} has an older schema. Run `perdure migrate` on it first.")


async def _identity(target: Database, connection: Connection) -> str | None:
    """The target's identity, or None if it has no schema yet."""
    if not await schema.pending_sql(target, connection):
        return str(await connection.fetchval("SELECT identity FROM perdure.meta"))
    if await connection.fetchval("SELECT to_regclass('perdure.meta') IS NOT NULL"):
        raise _older(target.url.label)
    return None


async def _check_unused(target: Database, connection: Connection, path: Path, *, marked: bool) -> None:
    label = target.url.label
    used = [name for name in TABLES if await connection.fetchval(f"SELECT true FROM perdure.{name} LIMIT 1")]
    if used and marked:
        raise Conflict(
            f"{path} was already copied to {label}, or that database was used after a copy was cut short. "
            "If `perdure runs` lists your runs there, use it as it is. If not, run that on the file, "
            "which says how to go back."
        )
    if used:
        raise Conflict(
            f"{label} already holds Perdure data ({', '.join(used)}), and databases cannot be merged. "
            "Create an empty database, and give its URL."
        )
    if await connection.fetchval("SELECT true FROM perdure.workers WHERE expires_at >= clock_timestamp()"):
        raise Conflict(f"{label} has a live worker. Stop it until the copy is made.")


async def _index_vectors(source: sqlite3.Connection, target: Database) -> None:
    """Make the vector indexes while the table is empty, or the next write would wait for them to be built."""
    if sizes := source.execute("SELECT DISTINCT length(embedding) FROM vectors").fetchall():
        pool = await target.pool(1)
        try:
            store = await PgVectorStore.open(pool)
            for (size,) in sizes:
                await store.index(size // _FLOAT_BYTES)
        finally:
            await pool.close()


async def _copy_table(source: sqlite3.Connection, connection: Connection, table: str) -> int:
    types = dict(await connection.fetch(_TYPES, f"perdure.{table}"))
    in_file = source.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
    columns = [name for (name,) in in_file if (table, name) not in _ONLY_IN_SQLITE]
    with closing(source.execute(f"SELECT {', '.join(columns)} FROM {table}")) as rows:
        conversions = [_CONVERSIONS.get(types[column]) for column in columns]
        records = (
            [convert(value) if convert else value for convert, value in zip(conversions, row, strict=True)]
            for row in rows
        )
        try:
            status = await connection.copy_records_to_table(
                table, schema_name="perdure", columns=columns, records=records
            )
        except (asyncpg.DataError, asyncpg.ProgramLimitExceededError) as error:
            raise ConfigError(
                f"PostgreSQL cannot hold a row of the table {table}: {str(error).splitlines()[0]}. "
                "Nothing was copied. Correct or delete that row in the file."
            ) from None
    return int(status.removeprefix("COPY "))
