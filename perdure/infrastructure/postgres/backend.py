"""The backend's Protocols over PostgreSQL. The rules are in `migrations/`, as functions."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from perdure.infrastructure.hints import Relay
from perdure.infrastructure.journal import LogJournal
from perdure.infrastructure.postgres import commit_encoding, readers, schema
from perdure.infrastructure.postgres.broadcast import NotifyBroadcast
from perdure.infrastructure.postgres.database import STATEMENT_TIMEOUT, Connection, Database
from perdure.infrastructure.postgres.erasure import ERASE_TIMEOUT, PostgresErasure
from perdure.infrastructure.postgres.graph import PostgresGraphStore
from perdure.infrastructure.postgres.hints import HintCipher
from perdure.infrastructure.postgres.meter import PostgresMeter
from perdure.infrastructure.postgres.register import PostgresFollowGraph, PostgresRegister
from perdure.infrastructure.postgres.scheduler import PostgresScheduler
from perdure.infrastructure.postgres.sealing import PostgresSealing
from perdure.infrastructure.postgres.stores import PostgresMemory
from perdure.infrastructure.postgres.tasks import PostgresTaskStore
from perdure.infrastructure.postgres.vectors import PgVectorStore
from perdure.infrastructure.storage import migrations
from perdure.kernel.core.errors import ConfigError, Unavailable
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.commit import Commit, Outcome, Verdict
from perdure.kernel.storage.graph import GraphStore
from perdure.kernel.storage.search import Memory, VectorStore
from perdure.kernel.storage.tasks import TaskStore

_ENDED = (
    "The tool ended the transaction itself, so its writes may stand. Leave COMMIT and ROLLBACK to Perdure."
)


class PostgresBackend:
    """An async context manager. Without `notify` it sends and hears no hints from other processes."""

    def __init__(self, url: str, *, pool_size: int = 10, migrate: bool = True, notify: bool = True) -> None:
        self._database = Database(url)
        self._pool_size, self._migrate, self._notify = pool_size, migrate, notify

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
        """The migrations that opening it would apply. This changes nothing."""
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
        pool = self._pool = await database.pool(self._pool_size)
        # Tools keep their connections for long and may change them, so they get a pool of their own.
        self._tools = await database.pool(self._pool_size, reset=True)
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
        self.stores: dict[Any, Callable[[], Any]] = {}
        self.stores[GraphStore] = lambda: PostgresGraphStore(pool)
        self.stores[TaskStore] = lambda: PostgresTaskStore(pool)
        self.stores[Memory] = lambda: PostgresMemory(pool)
        self.stores[VectorStore] = lambda: PgVectorStore.open(pool)
        # On connections of their own, these wait for no reader, and find their statements planned.
        self._commits, self._hints = await database.pool(1), await database.pool(1)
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


@dataclass
class PostgresTransaction:
    _database: Database
    connection: Connection

    async def begin(self) -> None:
        # Through asyncpg's own object, so that the tool can nest savepoints in it.
        self._own = self.connection.transaction(isolation="read_committed")
        self._open = False
        with self._database.translated():
            async with asyncio.timeout(STATEMENT_TIMEOUT):
                await self._own.start()
                self._open = True
                await self._end_if_idle_for("60s")

    async def _end_if_idle_for(self, time: str) -> None:
        """A paused worker must not keep its locks."""
        await self.connection.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{time}'")

    async def commit(self, commit: Commit) -> Verdict:
        with self._database.translated():
            async with asyncio.timeout(STATEMENT_TIMEOUT):
                if not self.connection.is_in_transaction():
                    raise ConfigError(_ENDED)
                await self._end_if_idle_for("3s")  # from here on it holds the run's row
                verdict = commit_encoding.verdict(
                    await self.connection.fetchrow(
                        commit_encoding.COMMIT, *commit_encoding.arguments([commit])
                    )
                )
                if verdict.outcome is Outcome.APPLIED:
                    self._open = False
                    await self._own.commit()
                return verdict

    async def roll_back(self) -> None:
        if self._open:
            try:
                ended = not self.connection.is_in_transaction()
                await asyncio.wait_for(self._own.rollback(), STATEMENT_TIMEOUT)
            except Exception:
                raise Unavailable(f"{self._database.url.label} ended the tool's transaction.") from None
            if ended:
                raise ConfigError(_ENDED)
