"""Make the databases of format 1, and pin the migrations. Once released, they are never made again.

python -m tests.release.format_1.make
"""

import asyncio
import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import asyncpg

from perdure.infrastructure.storage.migrations import scripts
from tests.release import migrations
from tests.release.format_1.app import MADE_AT
from tests.release.format_1.lives import LIVES
from tests.support.services import new_database, postgres_service

HERE = Path(__file__).parent

_TABLES = """SELECT relname, string_agg(format('quote_nullable(%I)', attname), ', ' ORDER BY attnum)
    FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relnamespace = 'perdure'::regnamespace AND relkind = 'r' AND attnum > 0 GROUP BY 1 ORDER BY 1"""


async def fill(url, expire_leases):
    """Gives what the outside world saw. Leases go by real time, so they are moved to the stored date."""
    seen = {"effects": []}
    for name in LIVES:
        command = sys.executable, "-m", "tests.release.format_1.lives", name, url
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        try:
            async for line in process.stdout:
                if "ready" in (news := json.loads(line)):
                    break
                seen["effects"] += [news.pop("effect")] if "effect" in news else []
                seen |= news
            else:
                sys.exit(f"The process {name} ended before it was ready.")
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
        await expire_leases()
    return seen


async def make_sqlite():
    with tempfile.TemporaryDirectory() as folder:
        live, made = Path(folder, "live.db"), Path(folder, "made.db")

        async def expire_leases():
            with closing(sqlite3.connect(live, isolation_level=None)) as db:
                db.execute("UPDATE workers SET expires_at = ?", [MADE_AT.timestamp()])

        seen = await fill(f"sqlite:///{live}", expire_leases)
        with closing(sqlite3.connect(live)) as db:
            db.execute("VACUUM INTO ?", [str(made)])
        (HERE / "sqlite.db").write_bytes(made.read_bytes())
    return seen


async def make_postgres(server):
    async with new_database(server) as url:
        db = await asyncpg.connect(url, server_settings={"timezone": "UTC"})
        try:
            seen = await fill(url, lambda: db.execute("UPDATE perdure.workers SET expires_at = $1", MADE_AT))
            # Not pg_dump, whose output needs psql, as new a server, and pgvector if the source had it.
            lines = [*scripts("perdure.infrastructure.postgres"), "DELETE FROM perdure.meta;"]
            for table, columns in await db.fetch(_TABLES):
                rows = await db.fetch(f"SELECT concat_ws(', ', {columns}) FROM perdure.{table} ORDER BY 1")
                lines += [f"INSERT INTO perdure.{table} VALUES ({row[0]});" for row in rows]
        finally:
            await db.close()
    (HERE / "postgres.sql").write_text("\n".join(lines) + "\n", "utf-8", newline="\n")
    return seen


if __name__ == "__main__":
    with postgres_service() as server:
        recorded = {"sqlite": asyncio.run(make_sqlite()), "postgres": asyncio.run(make_postgres(server))}
    (HERE / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
    migrations.FILE.write_text("".join(f"{line}\n" for line in migrations.checksums()))
