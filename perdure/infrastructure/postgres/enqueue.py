"""Writing a new run through the application's own PostgreSQL connection.

The run must share the fate of the application's transaction. Most libraries send BEGIN only with the first
statement, and their own flags do not tell that from autocommit. So a connection that looks idle is sent a
trivial query, through the library that owns it, and then the server's transaction status decides.

None of these libraries is a dependency. One is imported only when the caller has given one of its objects.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from perdure.infrastructure.postgres.wire import Payloads, described, dumps
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.runtime.commit import Commit

Row = Sequence[Any] | None
"""None, or what the run that already has the id was started with: agent, thread, event and blob."""

_SQL = (
    "SELECT * FROM perdure.enqueue("
    "CAST({} AS text)::jsonb, CAST({} AS bytea), CAST({} AS text), CAST({} AS bytea))"
)
_DBAPI_SQL = _SQL.format("%s", "%s", "%s", "%s")
_FIRST_STATEMENT = "SELECT 1"
_IDLE = 0
"""libpq's PQTRANS_IDLE, which both psycopg 2 and 3 report."""
_NO_SCHEMA = ("3F000", "42883")
"""The SQLSTATEs of a missing schema and a missing function."""


@dataclass(frozen=True)
class _Insert:
    arguments: tuple[Any, ...]
    require_transaction: bool

    def check_transaction(self, driver_connection: Any) -> None:
        if self.require_transaction and not _in_transaction(driver_connection):
            raise InvalidInput(
                "enqueue got a connection that is in no transaction, so a rollback would not undo the run. "
                "Open a transaction first; with SQLAlchemy, give the Session or Connection itself. "
                "To start the run at once, pass require_transaction=False."
            )


def write(
    connection: Any, commit: Commit, blob: tuple[str, bytes] | None, require_transaction: bool
) -> Row | Awaitable[Row]:
    """Gives an awaitable if the connection is async."""
    payloads = Payloads()
    description = dumps(described(commit, payloads))
    insert = _Insert((description, bytes(payloads.bytes), *(blob or (None, None))), require_transaction)
    return _writer(connection)(connection, insert)


def _writer(connection: Any) -> Callable[[Any, _Insert], Row | Awaitable[Row]]:
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(connection).__mro__}
    for known, writer in _WRITERS.items():
        if known in classes:
            return writer
    # Pools and instrumentation wrap these connections in classes of their own.
    if hasattr(connection, "is_in_transaction"):
        return _write_asyncpg
    if hasattr(connection, "pgconn"):
        return _write_psycopg_async if inspect.iscoroutinefunction(connection.execute) else _write_psycopg
    if hasattr(connection, "get_transaction_status"):
        return _write_psycopg2
    raise InvalidInput(
        f"enqueue got a {type(connection).__name__}. Give a connection of psycopg, asyncpg or Django, "
        "or a Session or Connection of SQLAlchemy."
    )


def _in_transaction(driver_connection: Any) -> bool:
    if hasattr(driver_connection, "is_in_transaction"):
        return bool(driver_connection.is_in_transaction())
    return bool(driver_connection.info.transaction_status != _IDLE)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # SQLAlchemy and Django raise their own error from the driver's.
        for each in (error, error.__cause__):
            if (getattr(each, "sqlstate", None) or getattr(each, "pgcode", None)) in _NO_SCHEMA:
                raise ConfigError("This database has no Perdure schema yet. Run: perdure migrate") from error
        raise


async def _write_asyncpg(connection: Any, insert: _Insert) -> Row:
    insert.check_transaction(connection)
    with _explained():
        row = await connection.fetchrow(_SQL.format("$1", "$2", "$3", "$4"), *insert.arguments)
    return None if row is None else tuple(row)


def _write_cursor(cursor: Any, driver_connection: Any, insert: _Insert, **options: Any) -> Row:
    if not _in_transaction(driver_connection):
        cursor.execute(_FIRST_STATEMENT, **options)
    insert.check_transaction(driver_connection)
    with _explained():
        cursor.execute(_DBAPI_SQL, insert.arguments, **options)
        row: Row = cursor.fetchone()
    return row


def _write_psycopg(connection: Any, insert: _Insert) -> Row:
    import psycopg

    # A plain cursor gives tuples and takes %s, whatever the connection's own factories are.
    with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        return _write_cursor(cursor, connection, insert, prepare=False)


async def _write_psycopg_async(connection: Any, insert: _Insert) -> Row:
    import psycopg

    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        if not _in_transaction(connection):
            await cursor.execute(_FIRST_STATEMENT, prepare=False)
        insert.check_transaction(connection)
        with _explained():
            await cursor.execute(_DBAPI_SQL, insert.arguments, prepare=False)
            return await cursor.fetchone()


def _write_psycopg2(connection: Any, insert: _Insert) -> Row:
    from psycopg2.extensions import cursor as plain_cursor  # type: ignore[import-untyped]

    with connection.cursor(cursor_factory=plain_cursor) as cursor:
        return _write_cursor(cursor, connection, insert)


def _write_django(connection: Any, insert: _Insert) -> Row:
    if connection.vendor != "postgresql":
        raise InvalidInput(f"enqueue got a connection to {connection.vendor}. Give one to PostgreSQL.")
    with connection.cursor() as cursor:
        return _write_cursor(cursor, connection.connection, insert)


def _write_sqlalchemy(connection: Any, insert: _Insert) -> Row:
    from sqlalchemy import text

    dialect = connection.dialect
    if dialect.name != "postgresql" or not dialect.driver.startswith(("psycopg", "asyncpg")):
        raise InvalidInput(
            f"enqueue got a connection to {dialect.name}+{dialect.driver}. "
            "Give one to PostgreSQL, through psycopg, psycopg2 or asyncpg."
        )
    driver_connection = connection.connection.driver_connection
    if not _in_transaction(driver_connection):
        connection.execute(text(_FIRST_STATEMENT)).close()
    insert.check_transaction(driver_connection)
    names = ("description", "payloads", "blob_key", "blob")
    statement = text(_SQL.format(*(f":{name}" for name in names)))
    with _explained():
        row: Row = connection.execute(statement, dict(zip(names, insert.arguments, strict=True))).first()
    return row


def _write_session(session: Any, insert: _Insert) -> Row:
    return _write_sqlalchemy(session.connection(), insert)


async def _write_sqlalchemy_async(connection: Any, insert: _Insert) -> Row:
    row: Row = await connection.run_sync(_write_sqlalchemy, insert)
    return row


async def _write_session_async(session: Any, insert: _Insert) -> Row:
    return await _write_sqlalchemy_async(await session.connection(), insert)


_WRITERS: dict[tuple[str, str], Callable[[Any, _Insert], Row | Awaitable[Row]]] = {
    ("sqlalchemy", "Connection"): _write_sqlalchemy,
    ("sqlalchemy", "Session"): _write_session,
    ("sqlalchemy", "scoped_session"): _write_session,
    ("sqlalchemy", "AsyncConnection"): _write_sqlalchemy_async,
    ("sqlalchemy", "AsyncSession"): _write_session_async,
    ("sqlalchemy", "async_scoped_session"): _write_session_async,
    ("django", "ConnectionProxy"): _write_django,
    ("django", "BaseDatabaseWrapper"): _write_django,
}
"""By the package and name of a base class."""
