"""Opening a copy of a pinned database. A file is a SQLite database or a PostgreSQL dump, perhaps gzipped."""

import gzip
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg

from tests.support.services import new_database

FORMATS = sorted(Path(__file__).parent.glob("format_*"), key=lambda path: int(path.name.partition("_")[2]))


def contents(file):
    return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()


def sqlite_copy(file, folder):
    copy = folder / "copy.db"
    copy.write_bytes(contents(file))
    return copy


@asynccontextmanager
async def postgres_copy(file, server):
    """Gives the URL of a new database that holds the dump."""
    async with new_database(server) as url:
        db = await asyncpg.connect(url)
        try:
            await db.execute(contents(file).decode())
        finally:
            await db.close()
        yield url
