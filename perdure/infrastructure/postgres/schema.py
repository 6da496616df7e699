"""Checking the server, and bringing the schema up to date."""

from perdure.infrastructure import migrations
from perdure.infrastructure.postgres.database import Connection, Database
from perdure.kernel.core.errors import ConfigError

OLDEST_SERVER = 15
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('perdure migrations', 2))"
_TABLES = """SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE nspname = 'perdure' AND relkind = 'r'"""


async def check_server(database: Database, connection: Connection) -> None:
    """Also finds out whether a pooler is in between: one makes up the process id that it tells clients."""
    version, pid, encoding, isolation = await connection.fetchrow(
        """SELECT current_setting('server_version_num')::int / 10000, pg_backend_pid(),
            current_setting('server_encoding'), current_setting('default_transaction_isolation')"""
    )
    label = database.url.label
    database.pooled = pid != connection.get_server_pid() or database.url.options.get("pgbouncer") == "true"
    if version < OLDEST_SERVER:
        raise ConfigError(f"{label} is version {version}. Use {OLDEST_SERVER} or later.")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(f"{label} has the encoding {encoding}. Create the database with ENCODING 'UTF8'.")
    if database.pooled and isolation != "read committed":
        raise ConfigError(
            f"{label} is behind a pooler, and its transactions default to {isolation}. "
            "Run: ALTER ROLE ... SET default_transaction_isolation = 'read committed'"
        )


async def pending_sql(database: Database, connection: Connection) -> list[str]:
    tables = {row[0] for row in await connection.fetch(_TABLES)}
    if tables and not {"meta", "runs", "events"} <= tables:
        raise ConfigError(
            f"{database.url.label} has a schema named perdure that is not ours. "
            "Rename it, or use another database."
        )
    version = await connection.fetchval("SELECT version FROM perdure.meta") if tables else 0
    pending = migrations.pending("perdure.infrastructure.postgres", version, database.url.label)
    return [f"{script}\nUPDATE perdure.meta SET version = {number};\n" for number, script in pending]


async def migrate(database: Database, connection: Connection) -> None:
    """Of many processes that boot at once, one migrates, and the others then find nothing to do."""
    async with connection.transaction(isolation="read_committed"):
        await connection.execute(_LOCK)
        for sql in await pending_sql(database, connection):
            await connection.execute(sql)
