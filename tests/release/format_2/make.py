"""Make the databases of format 2. Once it is released, they are never made again.

python -m tests.release.format_2.make
"""

import asyncio
import gzip
import json
import os
import socket
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import asyncpg

from perdure.infrastructure.storage.migrations import scripts
from tests.release.format_1.app import MADE_AT
from tests.release.format_2.lives import LIVES
from tests.release.migrations import checksums
from tests.support.services import new_database, postgres_service

HERE = Path(__file__).parent

_TABLES = """SELECT relname, string_agg(format('quote_nullable(%I)', attname), ', ' ORDER BY attnum)
    FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
    WHERE relnamespace = 'perdure'::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
    GROUP BY 1 ORDER BY 1"""


async def fill(url, content, expire_leases):
    """Gives what the outside world saw. Leases go by real time, so they are moved to the stored date."""
    seen = {"effects": []}
    no_settings = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
    for name in LIVES:
        command = sys.executable, "-m", "tests.release.format_2.lives", name, url, content
        process = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.PIPE, env=no_settings
        )
        try:
            async for line in process.stdout:
                if "ready" in (news := json.loads(line)):
                    break
                seen["effects"] += [news.pop("effect")] if "effect" in news else []
                seen |= news
            else:
                raise RuntimeError(f"The process {name} ended before it was ready.")
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
        await expire_leases()
    return seen


async def make_sqlite(content):
    with tempfile.TemporaryDirectory() as folder:
        live, made = Path(folder, "live.db"), Path(folder, "made.db")

        async def expire_leases():
            with closing(sqlite3.connect(live, isolation_level=None)) as db:
                db.execute("UPDATE workers SET expires_at = ?", [MADE_AT.timestamp()])

        seen = await fill(f"sqlite:///{live}", content, expire_leases)
        with closing(sqlite3.connect(live)) as db:
            db.execute("VACUUM INTO ?", [str(made)])
        return made.read_bytes(), seen


async def make_postgres(content, server):
    async with new_database(server) as url:
        db = await asyncpg.connect(url, server_settings={"timezone": "UTC"})
        try:
            expire = "UPDATE perdure.workers SET expires_at = $1"
            seen = await fill(url, content, lambda: db.execute(expire, MADE_AT))
            # Not pg_dump, whose output needs psql, as new a server, and pgvector if the source had it.
            lines = [*scripts("perdure.infrastructure.postgres"), "DELETE FROM perdure.meta;"]
            for table, columns in await db.fetch(_TABLES):
                rows = await db.fetch(f"SELECT concat_ws(', ', {columns}) FROM perdure.{table} ORDER BY 1")
                lines += [f"INSERT INTO perdure.{table} VALUES ({row[0]});" for row in rows]
            lines.append("SELECT perdure.guard(); -- the triggers of a sealed database\n")
        finally:
            await db.close()
    return "\n".join(lines).encode(), seen


def check_names_no_machine(name, data):
    """A dump has events in hex. Sealed content cannot be searched, but the same processes wrote it."""
    host = "".join(filter(str.isalnum, socket.gethostname()))
    for text in (str(HERE.parents[2]), sys.prefix, f"{tempfile.gettempdir()}/", f'"{host}-'):
        if text.encode() in data or text.encode().hex().encode() in data:
            sys.exit(f"{name} would hold {text}, which belongs to this machine. Nothing was written.")


async def main(server):
    async with asyncio.TaskGroup() as group:
        tasks = {}
        for content in ("plain", "sealed"):
            tasks[f"{content}.db.gz"] = group.create_task(make_sqlite(content))
            tasks[f"{content}.sql.gz"] = group.create_task(make_postgres(content, server))
    made = {name: task.result() for name, task in tasks.items()}
    for name, (data, _) in made.items():
        check_names_no_machine(name, data)
    recorded = {"migrations": checksums()}
    for name, (data, seen) in made.items():
        (HERE / name).write_bytes(gzip.compress(data, mtime=0))
        recorded[name] = {**seen, "effects": [" | ".join(each) for each in seen["effects"]]}
    (HERE / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    with postgres_service() as server:
        asyncio.run(main(server))
