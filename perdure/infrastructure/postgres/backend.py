"""The backend's Protocols over PostgreSQL. The rules are in `migrations/`, as functions."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from perdure.infrastructure.hints import Relay
from perdure.infrastructure.postgres import commit_encoding, readers, schema
from perdure.infrastructure.postgres.catalog import PostgresCatalog, PostgresFailureCounts
from perdure.infrastructure.postgres.database import STATEMENT_TIMEOUT, Connection, Database
from perdure.infrastructure.postgres.erasure import ERASE_TIMEOUT, PostgresErasure
from perdure.infrastructure.postgres.hints import HintCipher, NotifyBroadcast
from perdure.infrastructure.postgres.monitoring import PostgresCensus, PostgresOutbox
from perdure.infrastructure.postgres.register import PostgresFollowGraph, PostgresMeter, PostgresRegister
from perdure.infrastructure.postgres.scheduler import PostgresScheduler
from perdure.infrastructure.postgres.sealing import PostgresSealing
from perdure.infrastructure.postgres.stores import PostgresGraphStore, PostgresMemory, PostgresTaskStore
from perdure.infrastructure.postgres.vectors import PgVectorStore
from perdure.infrastructure.storage import migrations
from perdure.infrastructure.storage.rows import LogJournal
from perdure.kernel.core.errors import ConfigError, Unavailable
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.commit import Commit, Outcome, Verdict
from perdure.kernel.storage.graph import GraphStore
from perdure.kernel.storage.search import Memory, VectorStore
from perdure.kernel.storage.tasks import TaskStore

_IDLE_IN_TOOL = "60s"
"""A tool may do slow work between its statements, and until it commits it holds only its own locks."""
_IDLE_IN_COMMIT = "3s"
"""The commit locks the run's row, which a takeover needs. So this is well within the default lease."""

_ENDED = (
    "The tool ended the transaction itself, so its writes may stand. Leave COMMIT and ROLLBACK to Perdure."
)


class PostgresBackend:
    """An async context manager. Without `notify` it sends and hears no hints from other processes.

    Its members exist only once it is entered, because how to connect depends on whether a pooler is in
    between.
    """

    def __init__(self, url: str, *, pool_size: int = 10, migrate: bool = True, notify: bool = True) -> None:
        self._database = Database(url)
        self.pool_size = pool_size
        self._migrate = migrate
        self._notify = notify

    @asynccontextmanager
    async def _checked_connection(self) -> AsyncIterator[Connection]:
        connection = await self._database.connect()
        try:
            with self._database.translated():
                await schema.check_server(self._database, connection)
                yield connection
        finally:
            connection.terminate()

    async def pending_sql(self) -> list[str]:
        """The migrations that opening the database would apply. This changes nothing."""
        async with self._checked_connection() as connection:
            return await schema.pending_sql(self._database, connection)

    async def __aenter__(self) -> Self:
        database = self._database
        async with self._checked_connection() as connection:
            if await schema.pending_sql(database, connection):
                if not self._migrate:
                    raise migrations.behind(database.url.label)
                await schema.migrate(database, connection)
            self.identity: str = await connection.fetchval("SELECT identity FROM perdure.meta")
            cipher = HintCipher(await connection.fetchval("SELECT hint_key FROM perdure.meta"))
        pool = await database.pool(self.pool_size)
        self._pool = pool
        # Tools keep their connections for long and may change them, so they get a pool of their own.
        self._tools = await database.pool(self.pool_size, reset=True)
        self.events = readers.PostgresEventLog(pool)
        self.journal = LogJournal(self.events)
        self.inbox = readers.PostgresInbox(pool)
        self.history = readers.PostgresHistoryProvider(pool)
        self.runs = readers.PostgresSupervisor(pool)
        self.requests = readers.PostgresRequestBook(pool)
        self.blobs = readers.PostgresBlobStore(pool)
        self.follows = PostgresFollowGraph(pool)
        self.meter = PostgresMeter(pool)
        self.register = PostgresRegister(pool)
        self.sealing = PostgresSealing(pool)
        self.scheduler = PostgresScheduler(pool)
        self.erasure = PostgresErasure(pool)
        self.catalog = PostgresCatalog(pool)
        self.outbox = PostgresOutbox(pool)
        self.failures = PostgresFailureCounts(pool)
        self.census = PostgresCensus(pool)
        self.stores: dict[Any, Callable[[], Any]] = {
            GraphStore: lambda: PostgresGraphStore(pool),
            TaskStore: lambda: PostgresTaskStore(pool),
            Memory: lambda: PostgresMemory(pool),
            VectorStore: lambda: PgVectorStore.open(pool),
        }
        # Commits and hints each keep one connection, so they wait for no reader and reuse their query plans.
        self._commits = await database.pool(1)
        self._hints = await database.pool(1)
        self.notifier = Relay(NotifyBroadcast(self._hints), database.url.label, cipher)
        if self._notify:
            self.notifier.start()
        return self

    async def __aexit__(self, *error: object) -> None:
        try:
            await self.notifier.stop()
        finally:
            pools = self._pool, self._tools, self._commits, self._hints
            await asyncio.gather(*(each.close() for each in pools))

    async def commit(self, commits: Sequence[Commit]) -> Sequence[Verdict]:
        return [
            commit_encoding.verdict(row)
            for row in await self._commits.rows(commit_encoding.COMMIT, *commit_encoding.arguments(commits))
        ]

    async def erase(self, thread: AgentId, before: float | None, limit: int) -> Sequence[str] | None:
        sql = "SELECT perdure.erase($1, $2, $3, $4, $5)"
        arguments = thread.tenant, thread.name, thread.key, before, limit
        erased: list[str] | None = (await self._pool.rows(sql, *arguments, timeout=ERASE_TIMEOUT))[0][0]
        return erased

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["PostgresTransaction"]:
        async with self._tools.connection() as connection:
            transaction = PostgresTransaction(self._database, connection)
            try:
                await transaction.begin()
                yield transaction
            finally:
                await transaction.roll_back()


class PostgresTransaction:
    """One transaction for a tool's own writes and the commit of its result, so both stand or neither."""

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self.connection = connection
        # Through asyncpg's own object, so that the tool can nest savepoints in it.
        self._transaction = connection.transaction(isolation="read_committed")
        self._open = False

    async def begin(self) -> None:
        with self._database.translated():
            async with asyncio.timeout(STATEMENT_TIMEOUT):
                await self._transaction.start()
                self._open = True
                await self._end_if_idle_for(_IDLE_IN_TOOL)

    async def _end_if_idle_for(self, time: str) -> None:
        """Have the server end the transaction if it goes idle, so a paused worker loses its locks."""
        await self.connection.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{time}'")

    async def commit(self, commit: Commit) -> Verdict:
        with self._database.translated():
            async with asyncio.timeout(STATEMENT_TIMEOUT):
                if not self.connection.is_in_transaction():
                    raise ConfigError(_ENDED)
                await self._end_if_idle_for(_IDLE_IN_COMMIT)
                verdict = commit_encoding.verdict(
                    await self.connection.fetchrow(
                        commit_encoding.COMMIT, *commit_encoding.arguments([commit])
                    )
                )
                if verdict.outcome is Outcome.APPLIED:
                    self._open = False
                    await self._transaction.commit()
                return verdict

    async def roll_back(self) -> None:
        if self._open:
            try:
                ended = not self.connection.is_in_transaction()
                await asyncio.wait_for(self._transaction.rollback(), STATEMENT_TIMEOUT)
            except Exception:
                raise Unavailable(f"{self._database.url.label} ended the tool's transaction.") from None
            if ended:
                raise ConfigError(_ENDED)
