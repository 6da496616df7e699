"""A throw-away database for each sample, and what the sample cost it."""

import asyncio
import os
import sqlite3
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_STORED = """
SELECT coalesce(sum(pg_total_relation_size(c.oid)), 0)::bigint
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind = 'r' AND n.nspname NOT IN ('pg_catalog', 'information_schema')
"""


async def value(url: str, statement: str) -> Any:
    import asyncpg  # SQLite needs no extra

    db = await asyncpg.connect(url, timeout=10)
    try:
        return await db.fetchval(statement)
    finally:
        await db.close()


def ask(url: str, statement: str) -> Any:
    # In a thread, because some callers are inside an event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, value(url, statement)).result()


def _execute(url: str, statement: str) -> None:
    try:
        ask(url, statement)
    except Exception as error:
        raise SystemExit(f"{error}\nGive --postgres the URL of a role that may create databases.") from None


async def _server_cpu(url: str) -> float | None:
    """The seconds that all the server's processes have used, if they are on this machine."""
    import asyncpg

    db = await asyncpg.connect(url)
    processes = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has ended
            name, _, fields = path.read_text().rpartition(") ")
            if name.endswith("(postgres"):
                processes[path.parent.name] = fields.split()
    ours = processes.get(str(db.get_server_pid()))
    await db.close()
    if not ours:
        return None
    family = [fields for pid, fields in processes.items() if ours[1] in (pid, fields[1])]
    return sum(int(ticks) for fields in family for ticks in fields[11:15]) / os.sysconf("SC_CLK_TCK")


async def counters(backend: str, database: str) -> dict[str, float]:
    """Totals that only grow: bytes in tables and indexes, bytes of write-ahead log, and CPU seconds."""
    if backend == "memory":
        return {}
    if backend == "sqlite":
        with closing(sqlite3.connect(database)) as db:
            size = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
            return {"stored": size.fetchone()[0]}
    cpu = await _server_cpu(database)
    return {
        "stored": await value(database, _STORED),
        "wal": await value(database, "SELECT (pg_current_wal_lsn() - '0/0')::bigint"),
        **({} if cpu is None else {"server_cpu": cpu}),
    }


@contextmanager
def fresh(backend: str, postgres: str) -> Iterator[str]:
    """A PostgreSQL URL, or the path of a file."""
    if backend != "postgres":
        # Not the system's temporary folder: that is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(prefix=".sample-", dir=Path(__file__).parent) as folder:
            yield str(Path(folder, "sample.db"))
        return
    name, server = f"benchmark_{uuid.uuid4().hex[:12]}", urlsplit(postgres)
    _execute(postgres, f"CREATE DATABASE {name}")
    try:
        yield f"postgresql://{server.netloc}/{name}?{server.query}".removesuffix("?")
    finally:
        _execute(postgres, f"DROP DATABASE {name} WITH (FORCE)")
