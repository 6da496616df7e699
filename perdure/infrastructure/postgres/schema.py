"""Checking the server, and bringing the schema up to date."""

import asyncpg

from perdure.infrastructure.postgres.database import Connection, Database
from perdure.infrastructure.storage import migrations
from perdure.kernel.core.errors import ConfigError

OLDEST_SERVER = 15
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('perdure migrations', 5))"
_TABLES = """SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE nspname = 'perdure' AND relkind = 'r'"""
_OURS = {"meta", "runs", "events"}
# Each column is named for a grant, and is true if the role has it or there is nothing to have it on.
_PRIVILEGES = """SELECT
    n.oid IS NOT NULL OR has_database_privilege(current_database(), 'CREATE') AS "create schema",
    n.oid IS NULL OR has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE')
        AS "create tables",
    n.oid IS NULL OR has_schema_privilege(n.oid, 'USAGE') AS schema,
    NOT EXISTS (
        SELECT FROM pg_class c, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege
        WHERE relnamespace = n.oid AND relkind = 'r' AND (relname <> 'meta' OR privilege = 'SELECT')
          AND NOT has_table_privilege(c.oid, privilege)) AS tables,
    NOT EXISTS (
        SELECT FROM pg_proc p WHERE pronamespace = n.oid AND NOT has_function_privilege(p.oid, 'EXECUTE')
    ) AS functions
    FROM (SELECT) one LEFT JOIN pg_namespace n ON nspname = 'perdure'"""


async def check_server(database: Database, connection: Connection) -> None:
    """Raise `ConfigError` if the server's version, encoding or isolation level will not do."""
    await database.identify(connection)
    version, encoding, isolation = await connection.fetchrow(
        """SELECT current_setting('server_version_num')::int / 10000,
            current_setting('server_encoding'), current_setting('default_transaction_isolation')"""
    )
    label = database.url.label
    if version < OLDEST_SERVER:
        raise ConfigError(f"{label} is version {version}. Use {OLDEST_SERVER} or later.")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(f"{label} has the encoding {encoding}. Create the database with ENCODING 'UTF8'.")
    if database.pooled and isolation != "read committed":
        raise ConfigError(
            f"{label} is behind a pooler, and its transactions default to {isolation}. "
            "Run: ALTER ROLE ... SET default_transaction_isolation = 'read committed'"
        )


async def _lacking(connection: Connection, *, migrates: bool) -> list[str]:
    """The keys of `GRANTS` that this role needs and does not have."""
    tables = {row[0] for row in await connection.fetch(_TABLES)}
    held = await connection.fetchrow(_PRIVILEGES)
    if tables >= _OURS:
        return [need for need in ("schema", "tables", "functions") if not held[need]]
    return [need for need in ("create schema", "create tables") if migrates and not tables and not held[need]]


async def check_role(url: str, *, migrates: bool) -> None:
    """Raise `ConfigError` if the role lacks a privilege. Connecting only reads, so it would not show that."""
    database = Database(url)
    connection = await database.connect()
    try:
        with database.translated():
            await check_server(database, connection)
            needs = await _lacking(connection, migrates=migrates)
    finally:
        connection.terminate()
    if needs:
        raise ConfigError(
            f"The role {database.role} lacks privileges in {database.url.label}. {database.grants(*needs)}"
        )


async def pending_sql(database: Database, connection: Connection) -> list[str]:
    tables = {row[0] for row in await connection.fetch(_TABLES)}
    if tables and not tables >= _OURS:
        raise ConfigError(
            f"{database.url.label} has a schema named perdure that is not ours. "
            "Rename it, or use another database."
        )
    version = await connection.fetchval("SELECT version FROM perdure.meta") if tables else 0
    pending = migrations.pending("perdure.infrastructure.postgres", version, database.url.label)
    return [f"{script}\nUPDATE perdure.meta SET version = {number};\n" for number, script in pending]


async def migrate(database: Database, connection: Connection) -> None:
    """Apply the pending migrations. Of many processes that boot at once, one does, and the rest find none."""
    try:
        async with connection.transaction(isolation="read_committed"):
            await connection.execute(_LOCK)
            for sql in await pending_sql(database, connection):
                await connection.execute(sql)
    except asyncpg.InsufficientPrivilegeError as error:
        advice = "Run `perdure migrate` as the role that owns the schema perdure."
        if needs := await _lacking(connection, migrates=True):
            advice = f"Run `perdure migrate` as another role, or let this one. {database.grants(*needs)}"
        raise database.denied(error, advice) from None
