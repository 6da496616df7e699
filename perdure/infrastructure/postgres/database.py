"""Connections to PostgreSQL, and what their failures mean.

A connection can break after the server has committed and before it has answered. So every failure that may
pass becomes `Unavailable`, which means "outcome unknown, safe to send again": the storage rules recognise a
commit that is repeated. A failure that needs an operator becomes a `ConfigError`, and anything else is a bug
and is raised as it is. No translated error shows the URL's password.

After a failover a name can still lead to a node that only reads. So a connection is kept only if its node
takes writes, and once a write is refused for that reason, every connection of the process is replaced.
"""

import asyncio
import math
import os
import random
import secrets
import ssl as tls
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urlencode

import asyncpg

from perdure.infrastructure.extras import warn_once
from perdure.infrastructure.postgres import failures
from perdure.infrastructure.storage import sealing, server_url
from perdure.kernel.core.errors import ConfigError, Contended, StorageFull, Unavailable

CONNECT_TIMEOUT = 10
"""Seconds for each host, with room for a serverless one to wake. asyncpg's 60 would hide a wrong host."""
STATEMENT_TIMEOUT = 30
"""A connection that has been silent for this long is taken to be dead."""

KEPT_CONNECTIONS = 2
"""How many connections stay checked out between statements. Handing one back takes the loop four turns."""

KEPT_SECONDS = 30
"""A kept connection that has been idle for longer is closed, as a firewall may have dropped it silently."""

CONFLICT_TRIES = 5
"""A retry sees the winner of the race, so the second nearly always succeeds."""

CLOSE_SECONDS = 2
"""How long a server that does not answer may delay shutting down."""

# Options of other drivers and hosts. asyncpg would send them to the server as settings.
_IGNORED = {
    # libpq
    *("connect_timeout", "client_encoding", "fallback_application_name", "hostaddr", "load_balance_hosts"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("channel_binding", "gssencmode", "gssdelegation", "replication", "requiressl"),
    *("sslcertmode", "sslcompression", "sslkeylogfile", "sslsni"),
    *("min_protocol_version", "max_protocol_version", "scram_client_key", "scram_server_key"),
    *("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"),
    # Prisma, SQLAlchemy, node-postgres, pgx and Supabase
    *("connection_limit", "pool_timeout", "socket_timeout", "schema", "pgbouncer", "sslaccept"),
    *("prepared_statement_cache_size", "statement_cache_size", "ssl", "uselibpqcompat", "supa"),
    *("pool_max_conns", "pool_min_conns", "pool_max_conn_lifetime", "pool_max_conn_idle_time"),
}
_UNCHECKED = {"require_auth", "requirepeer", "sslcrldir"}
"""These ask for a check of the server that asyncpg cannot make, so they are not dropped in silence."""
_SSL = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_CONFLICTS = (
    asyncpg.DeadlockDetectedError,
    asyncpg.SerializationError,
    asyncpg.UniqueViolationError,
    asyncpg.OutOfMemoryError,  # another transaction may have filled the table of locks for a moment
)

GRANTS = {
    "connect": "CONNECT ON DATABASE {database}",
    "create schema": "CREATE ON DATABASE {database}",
    "create tables": "USAGE, CREATE ON SCHEMA perdure",
    "schema": "USAGE ON SCHEMA perdure",
    "tables": "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA perdure",
    "functions": "EXECUTE ON ALL FUNCTIONS IN SCHEMA perdure",
}
_DENIED = {
    "for schema perdure": ("schema", "tables"),
    "for table": ("tables",),
    "for function": ("functions",),
}

Connection = Any


def _dsns(url: server_url.ServerUrl) -> list[str]:
    """One for each host. asyncpg gives all hosts one timeout, which the first uses up if it is silent."""
    options = {name: value for name, value in url.options.items() if name not in _IGNORED | _UNCHECKED}
    for name in _UNCHECKED & url.options.keys():
        warn_once(f"The PostgreSQL option {name} is ignored. To check the server, use sslmode=verify-full.")
    if url.options.get("requiressl") == "1":
        options.setdefault("sslmode", "require")
    if address := url.options.get("hostaddr"):
        options.setdefault("host", address)  # a name comes first, as TLS needs it
    if ssl := url.options.get("ssl"):
        options.setdefault("sslmode", _SSL.get(ssl.lower(), ssl))
    if options.get("sslrootcert") == "system":
        options.update(sslrootcert=tls.get_default_verify_paths().cafile or "", sslmode="verify-full")
    options.setdefault("target_session_attrs", os.environ.get("PGTARGETSESSIONATTRS", "read-write"))
    query = urlencode(options, quote_via=quote)
    login, at, hosts = url.parts.netloc.rpartition("@")
    return [f"postgresql://{login}{at}{host}{url.parts.path}?{query}" for host in hosts.split(",")]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


async def _no_reset(connection: Connection) -> None:
    """Skip asyncpg's reset of a released connection. We set nothing on one, so the round trip is wasted."""


async def _connect(*arguments: Any, **options: Any) -> Connection:
    """`asyncpg.connect`, which gets a moment to finish if it is cancelled.

    Cancelled just as its socket opens, asyncpg would log an error.
    """
    attempt = asyncio.create_task(asyncpg.connect(*arguments, **options))
    try:
        await asyncio.wait([attempt])
    except asyncio.CancelledError:
        attempt.add_done_callback(_discard)
        try:
            await asyncio.wait([attempt], timeout=0.05)
        finally:
            if attempt.cancel():
                await asyncio.wait([attempt])
        raise
    return attempt.result()


def _discard(attempt: "asyncio.Task[Connection]") -> None:
    if not attempt.cancelled() and not attempt.exception():
        attempt.result().terminate()


class Database:
    """A server's address, and what is known of it. This opens connections and translates their errors."""

    def __init__(self, url: str) -> None:
        self.url = server_url.parse(url, "PostgreSQL")
        self.pooled = True
        """Whether a pooler such as PgBouncer may be in between, so that no connection state is safe."""
        role = unquote(self.url.parts.username or "") or self.url.options.get("user")
        name = unquote(self.url.parts.path[1:]) or self.url.options.get("dbname")
        self.role = _quoted(role) if role else "<role>"
        self.name = _quoted(name) if name else "<database>"
        """`role` and `name` are quoted for SQL. They are the URL's until `identify` has run."""
        self.generation = 0
        """Raised when a node refuses a write as read-only. Connections from before that are closed."""
        self.lock_key = secrets.randbits(63)
        """Each direct connection holds this advisory lock, so it is free once all of them are gone."""
        self._dsns = _dsns(self.url)
        self._next_host = 0

    async def identify(self, connection: Connection) -> None:
        """Learn the real role and database, and whether a pooler is in between. Call this before `pool`."""
        pid, self.role, self.name = await connection.fetchrow(
            "SELECT pg_backend_pid(), quote_ident(current_user), quote_ident(current_database())"
        )
        # A pooler makes up the process id that it tells its clients.
        self.pooled = pid != connection.get_server_pid() or self.url.options.get("pgbouncer") == "true"

    def grants(self, *needs: str) -> str:
        """Advice that gives the GRANT statements for these keys of `GRANTS`."""
        statements = (f"GRANT {GRANTS[need].format(database=self.name)} TO {self.role};" for need in needs)
        return f"As the owner or a superuser, run: {' '.join(statements)}"

    def denied(self, error: Exception, advice: str) -> ConfigError:
        return ConfigError(f"{self.url.label}: {self.url.scrub(error).splitlines()[0]}. {advice}")

    def _arguments(self) -> dict[str, Any]:
        settings = {} if "application_name" in self.url.options else {"application_name": "perdure"}
        if not self.pooled:
            settings["default_transaction_isolation"] = "read committed"
        return {
            "timeout": CONNECT_TIMEOUT,
            "statement_cache_size": 0 if self.pooled else 100,  # asyncpg's default
            "server_settings": settings,
        }

    async def _open(self, *_dsn: None, **options: Any) -> Connection:
        """Connect to the first host that takes writes, beginning with the last one that did."""
        hosts = len(self._dsns)
        first = self._next_host
        for turn in range(hosts - 1):
            with suppress(Unavailable), self.translated():
                return await self._open_host((first + turn) % hosts, options)
        return await self._open_host((first - 1) % hosts, options)

    async def _open_host(self, index: int, options: dict[str, Any]) -> Connection:
        try:
            connection = await _connect(self._dsns[index], **options, **self._arguments())
        except BaseException:  # also a cancel, or a caller with a short timeout would never get further
            self._next_host = (index + 1) % len(self._dsns)
            raise
        self._next_host = index
        if not self.pooled:
            try:
                sql = f"SELECT pg_advisory_lock_shared({self.lock_key})"
                await asyncio.wait_for(connection.execute(sql), CONNECT_TIMEOUT)
            except BaseException:
                connection.terminate()
                raise
        return connection

    async def connect(self) -> Connection:
        with self.translated():
            try:
                return await self._open()
            except tls.SSLError:  # a bad certificate is also a ValueError
                raise
            except asyncpg.InsufficientPrivilegeError as error:
                advice = self.grants("connect") if "CONNECT" in str(error) else "Check the URL's options."
                raise self.denied(error, advice) from None
            except (ValueError, asyncpg.UndefinedObjectError, asyncpg.InvalidParameterValueError) as error:
                raise ConfigError(
                    f"The URL of {self.url.label} has a wrong option: {self.url.scrub(error)}."
                ) from None

    async def pool(
        self, size: int, *, reset: bool = False, init: Callable[[Connection], Awaitable[None]] | None = None
    ) -> "Pool":
        """`init` is given each new connection."""
        options: dict[str, Any] = {"connect": self._open, "init": init, "reset": None if reset else _no_reset}
        pool = await asyncpg.create_pool(min_size=0, max_size=size, **options)
        return Pool(self, pool, 0 if reset else KEPT_CONNECTIONS)

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Turn the driver's errors into Perdure's, as the module's docstring describes."""
        label = self.url.label
        try:
            yield
        except asyncpg.InvalidCatalogNameError as error:
            raise self.denied(error, f"Check the URL, or create it: CREATE DATABASE {self.name};") from None
        except asyncpg.InvalidAuthorizationSpecificationError as error:
            advice = "Check the URL" + (" and its sslmode." if "encryption" in str(error) else ".")
            raise ConfigError(f"{label} refused the login: {self.url.scrub(error)}. {advice}") from None
        except asyncpg.InsufficientPrivilegeError as error:
            needs = next((needs for words, needs in _DENIED.items() if words in str(error)), None)
            advice = self.grants(*needs) if needs else "`perdure doctor` checks this role's privileges."
            raise self.denied(error, advice) from None
        except tls.SSLCertVerificationError as error:
            raise self.denied(error, "Check the URL's host, sslmode and sslrootcert.") from None
        except asyncpg.LockNotAvailableError:
            advice = "If it has enqueued a run with the same id, commit it or roll it back first."
            raise Contended(f"Another transaction in {label} holds a lock that is needed. {advice}") from None
        except asyncpg.DiskFullError:
            raise StorageFull(f"The disk of {label} is full. Free some space; nothing is lost.") from None
        except (asyncpg.ReadOnlySQLTransactionError, asyncpg.TargetServerAttributeNotMatched) as error:
            if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
                self.generation += 1
            raise Unavailable(
                f"{label} is read-only, as during a failover. If that lasts, name the primary in the URL."
            ) from None
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            if getattr(error, "sqlstate", None) == sealing.SQLSTATE:
                raise sealing.refusal() from None
            if remedy := failures.remedy(error):
                raise self.denied(error, remedy) from None
            if not failures.may_pass(error):
                raise
            advice = "Check that the server is up, and the URL's host and port."
            raise Unavailable(f"{label} cannot be reached: {self.url.scrub(error)}. {advice}") from None


class Pool:
    """An asyncpg pool that keeps a few connections checked out, and retries statements that lose a race."""

    def __init__(self, database: Database, pool: "asyncpg.Pool[Any]", keep: int) -> None:
        self.database = database
        self._pool = pool
        self._keep = keep
        self._kept: list[tuple[Connection, float]] = []
        self._waiting = 0
        self._generation = database.generation

    @property
    def is_connected(self) -> bool:
        return self._pool.get_size() > 0

    async def rows(self, sql: str, *arguments: Any, timeout: float | None = None) -> Sequence[Any]:
        """Run one statement, which is a transaction of its own."""
        tries = 0
        while True:
            tries += 1
            with self.database.translated(), suppress(*_CONFLICTS if tries < CONFLICT_TRIES else ()):
                async with self.connection() as connection, asyncio.timeout(timeout or STATEMENT_TIMEOUT):
                    rows: Sequence[Any] = await connection.fetch(sql, *arguments)
                    return rows
            # The statement lost a race and was rolled back. The random pause keeps the rivals apart.
            await asyncio.sleep(random.uniform(0, 0.02))

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        connection = await self._take()
        generation = self._generation
        reusable = False
        try:
            yield connection
            reusable = generation == self._generation
        except (TimeoutError, asyncio.CancelledError):
            _terminate(connection)  # releasing it would wait for a server that may never answer
            raise
        finally:
            if reusable and not self._waiting and len(self._kept) < self._keep:
                self._kept.append((connection, time.monotonic()))
            else:
                await self._release(connection)

    async def _take(self) -> Connection:
        if self._generation != self.database.generation:
            self._generation = self.database.generation
            await self._pool.expire_connections()  # each is closed when it is next released or acquired
            self._kept = [(connection, -math.inf) for connection, _ in self._kept]
        while self._kept:
            connection, since = self._kept.pop()
            with suppress(asyncpg.InterfaceError):  # it was closed, and the pool has taken it back
                if time.monotonic() - since < KEPT_SECONDS and not connection.is_closed():
                    return connection
                connection.terminate()
                await self._release(connection)
        self._waiting += 1
        try:
            with self.database.translated():
                return await self._pool.acquire()
        finally:
            self._waiting -= 1

    async def _release(self, connection: Connection) -> None:
        with suppress(Exception):  # the pool drops one that it cannot take back
            await self._pool.release(connection, timeout=CONNECT_TIMEOUT)

    async def close(self) -> None:
        self._keep = 0
        while self._kept:
            await self._release(self._kept.pop()[0])
        with suppress(Exception):  # on any failure the pool drops its connections instead
            await asyncio.wait_for(self._pool.close(), CLOSE_SECONDS)


def _terminate(connection: Connection) -> None:
    with suppress(asyncpg.InterfaceError):  # it is already back in the pool
        connection.terminate()
