"""Writing a new run through the application's own PostgreSQL connection, of psycopg or asyncpg."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from perdure.infrastructure.postgres.wire import Payloads, described, dumps
from perdure.infrastructure.warning import warn_once
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.runtime.commit import Commit

_SQL = "SELECT * FROM perdure.enqueue({}::text::jsonb, {}, {}::text, {}::bytea)"
Row = Sequence[Any] | None


def is_async(connection: Any) -> bool:
    if hasattr(connection, "is_in_transaction"):  # a pool of asyncpg can run statements too, and has none
        return True
    if hasattr(connection, "pgconn"):
        return inspect.iscoroutinefunction(connection.execute)
    raise InvalidInput(
        f"enqueue got a {type(connection).__name__}. Give a connection of psycopg 3 or asyncpg; "
        "from SQLAlchemy, its `connection.driver_connection`."
    )


def _arguments(commit: Commit, blob: tuple[str, bytes] | None) -> tuple[Any, ...]:
    payloads = Payloads()
    return dumps(described(commit, payloads)), bytes(payloads.bytes), *(blob or (None, None))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(error, "sqlstate", None) in ("3F000", "42883"):
            raise ConfigError("This database has no Perdure schema yet. Run: perdure migrate") from error
        raise


def _cursor(connection: Any) -> Any:
    """One that gives tuples and takes %s, whatever the connection's own factories are."""
    import psycopg

    kind = psycopg.AsyncCursor if is_async(connection) else psycopg.Cursor
    return kind(connection, row_factory=psycopg.rows.tuple_row)


def write(connection: Any, commit: Commit, blob: tuple[str, bytes] | None) -> Row:
    """Gives None, or what the run that has this id was started with: agent, thread, event and blob."""
    with _explained(), _cursor(connection) as cursor:
        row: Row = cursor.execute(
            _SQL.format(*["%s"] * 4), _arguments(commit, blob), prepare=False
        ).fetchone()
        return row


async def write_async(connection: Any, commit: Commit, blob: tuple[str, bytes] | None) -> Row:
    row: Any
    with _explained():
        if hasattr(connection, "fetchrow"):
            if not connection.is_in_transaction():
                warn_once(
                    "enqueue got a connection with no open transaction, so a rollback will not undo it. "
                    "SQLAlchemy opens one only with its first statement."
                )
            row = await connection.fetchrow(_SQL.format("$1", "$2", "$3", "$4"), *_arguments(commit, blob))
        else:
            async with _cursor(connection) as cursor:
                await cursor.execute(_SQL.format(*["%s"] * 4), _arguments(commit, blob), prepare=False)
                row = await cursor.fetchone()
    return None if row is None else tuple(row)
