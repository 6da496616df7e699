"""What a synced commit of one 200-byte row costs with no framework."""

import os
import sqlite3
import time
from contextlib import closing

from benchmarks.sample import Figures

TABLE = "CREATE TABLE floor (seq int PRIMARY KEY, body bytea)"


async def postgres(database: str, commits: int) -> Figures:
    import asyncpg

    db, body = await asyncpg.connect(database), os.urandom(200)
    await db.execute(TABLE)
    started = time.perf_counter()
    for seq in range(commits):
        await db.execute("INSERT INTO floor VALUES ($1, $2)", seq, body)
    seconds = time.perf_counter() - started
    await db.close()
    return {"commit_ms": seconds * 1000 / commits}


async def sqlite(database: str, commits: int) -> Figures:
    body = os.urandom(200)
    with closing(sqlite3.connect(database, isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {TABLE}")
        started = time.perf_counter()
        for seq in range(commits):
            db.execute("INSERT INTO floor VALUES (?, ?)", (seq, body))
        return {"commit_ms": (time.perf_counter() - started) * 1000 / commits}
