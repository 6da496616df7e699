"""Writing a new run through the application's own PostgreSQL connection.

The run must share the fate of the application's transaction. Most libraries send BEGIN only with the first
statement, and their own flags do not tell that from autocommit. So a connection that looks idle is sent a
trivial query, through the library that owns it, and then the server's transaction status decides.

None of these libraries is a dependency. One is imported only when the caller has given one of its objects.
"""

import inspect
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

from perdure.infrastructure.postgres.commit_encoding import Payloads, described, dumps
from perdure.infrastructure.storage import sealing
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.runtime.commit import Commit

Row = Sequence[Any] | None

_START = """SELECT * FROM perdure.enqueue(
    CAST({} AS text)::jsonb, CAST({} AS bytea), CAST({} AS text), CAST({} AS bytea))"""
_FIRST_STATEMENT = "SELECT 1"
_IDLE = 0
"""libpq's PQTRANS_IDLE, which both psycopg 2 and 3 report."""
_NO_SCHEMA = ("3F000", "42883")
"""The SQLSTATEs of a missing schema and a missing function."""


@dataclass(frozen=True)
class Statement:
    sql: str
    """SQL with {} for each argument, since every library writes parameters in its own way."""
    arguments: tuple[Any, ...] = ()
    require_transaction: bool = True

    def written(self, parameter: str) -> str:
        """The SQL in one library's style. `parameter` is its placeholder, with {} for the number."""
        return self.sql.format(*(parameter.format(index + 1) for index in range(len(self.arguments))))

    def check_transaction(self, driver_connection: Any) -> None:
        if self.require_transaction and not _in_transaction(driver_connection):
            raise InvalidInput(
                "enqueue got a connection that is in no transaction, so a rollback would not undo the run. "
                "Open a transaction first; with SQLAlchemy, give the Session or Connection itself. "
                "To start the run at once, pass require_transaction=False."
            )


Exchange = Generator[Statement, Row, Row]
"""A generator that yields statements and is sent each one's first row, for sync and async drivers alike.

Its result is None, or, if a run already has the id, that run's agent, thread, first event and blob.
"""


def starting(commit: Commit, blob: tuple[str, bytes] | None) -> Statement:
    payloads = Payloads()
    description = dumps(described(commit, payloads))
    return Statement(_START, (description, bytes(payloads.bytes), *(blob or (None, None))))


def plain_start(commit: Commit, blob: tuple[str, bytes] | None) -> Exchange:
    existing = yield starting(commit, blob)
    if existing and existing[2] and sealing.looks_sealed(bytes(existing[2])):
        raise sealing.missing_key()
    return existing


def write(connection: Any, exchange: Exchange, require_transaction: bool) -> Row | Awaitable[Row]:
    """Carry out the exchange on the application's connection. Returns an awaitable if that is async."""
    writer = _writer(connection)

    def execute(statement: Statement) -> Any:
        return writer(connection, replace(statement, require_transaction=require_transaction))

    async def write_async() -> Row:
        row = None
        try:
            while True:
                row = await execute(exchange.send(row))
        except StopIteration as end:
            return cast(Row, end.value)

    if inspect.iscoroutinefunction(writer):
        return write_async()
    row = None
    try:
        while True:
            row = execute(exchange.send(row))
    except StopIteration as end:
        return cast(Row, end.value)


def _writer(connection: Any) -> Callable[[Any, Statement], Row | Awaitable[Row]]:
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
            code = getattr(each, "sqlstate", None) or getattr(each, "pgcode", None)
            if code == sealing.SQLSTATE:
                raise ConfigError(sealing.REFUSAL) from None
            if code in _NO_SCHEMA:
                raise ConfigError("This database has no Perdure schema yet. Run: perdure migrate") from error
        raise


async def _write_asyncpg(connection: Any, statement: Statement) -> Row:
    statement.check_transaction(connection)
    with _explained():
        row = await connection.fetchrow(statement.written("${}"), *statement.arguments)
    return None if row is None else tuple(row)


def _write_cursor(cursor: Any, driver_connection: Any, statement: Statement, **options: Any) -> Row:
    if not _in_transaction(driver_connection):
        cursor.execute(_FIRST_STATEMENT, **options)
    statement.check_transaction(driver_connection)
    with _explained():
        cursor.execute(statement.written("%s"), statement.arguments, **options)
        row: Row = cursor.fetchone()
    return row


def _write_psycopg(connection: Any, statement: Statement) -> Row:
    import psycopg

    # A plain cursor gives tuples and takes %s, whatever the connection's own factories are.
    with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        return _write_cursor(cursor, connection, statement, prepare=False)


async def _write_psycopg_async(connection: Any, statement: Statement) -> Row:
    import psycopg

    async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
        if not _in_transaction(connection):
            await cursor.execute(_FIRST_STATEMENT, prepare=False)
        statement.check_transaction(connection)
        with _explained():
            await cursor.execute(statement.written("%s"), statement.arguments, prepare=False)
            return await cursor.fetchone()


def _write_psycopg2(connection: Any, statement: Statement) -> Row:
    from psycopg2.extensions import cursor as plain_cursor  # type: ignore[import-untyped]

    with connection.cursor(cursor_factory=plain_cursor) as cursor:
        return _write_cursor(cursor, connection, statement)


def _write_django(connection: Any, statement: Statement) -> Row:
    if connection.vendor != "postgresql":
        raise InvalidInput(f"enqueue got a connection to {connection.vendor}. Give one to PostgreSQL.")
    with connection.cursor() as cursor:
        return _write_cursor(cursor, connection.connection, statement)


def _write_sqlalchemy(connection: Any, statement: Statement) -> Row:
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
    statement.check_transaction(driver_connection)
    values = {f"p{number}": value for number, value in enumerate(statement.arguments, 1)}
    with _explained():
        row: Row = connection.execute(text(statement.written(":p{}")), values).first()
    return row


def _write_session(session: Any, statement: Statement) -> Row:
    return _write_sqlalchemy(session.connection(), statement)


async def _write_sqlalchemy_async(connection: Any, statement: Statement) -> Row:
    row: Row = await connection.run_sync(_write_sqlalchemy, statement)
    return row


async def _write_session_async(session: Any, statement: Statement) -> Row:
    return await _write_sqlalchemy_async(await session.connection(), statement)


_WRITERS: dict[tuple[str, str], Callable[[Any, Statement], Row | Awaitable[Row]]] = {
    ("sqlalchemy", "Connection"): _write_sqlalchemy,
    ("sqlalchemy", "Session"): _write_session,
    ("sqlalchemy", "scoped_session"): _write_session,
    ("sqlalchemy", "AsyncConnection"): _write_sqlalchemy_async,
    ("sqlalchemy", "AsyncSession"): _write_session_async,
    ("sqlalchemy", "async_scoped_session"): _write_session_async,
    ("django", "ConnectionProxy"): _write_django,
    ("django", "BaseDatabaseWrapper"): _write_django,
}
"""The writer for each kind of connection, by the package and name of one of its base classes."""
