"""`enqueue` with the connections that applications really hold."""

import inspect
import subprocess
import sys
from contextlib import AsyncExitStack, closing

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio

import perdure
from perdure import ConfigError, Conflict, InvalidInput

LARGE = "100% :large $1 " * 10_000
SQLALCHEMY = [
    *(
        f"{driver} {kind}"
        for driver in ("psycopg", "psycopg2")
        for kind in ("Connection", "Session", "scoped")
    ),
    *(
        f"{driver} {kind}"
        for driver in ("psycopg", "asyncpg")
        for kind in ("AsyncConnection", "AsyncSession", "async_scoped")
    ),
]


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def stored(url):
    async with perdure.connect(url, worker=False) as rt:
        return sorted(run.id for run in await rt.runs())


async def opened(stack, url, name, autocommit=False):
    """A connection that has run no statement yet."""
    driver, kind = name.split()
    if name == "psycopg2 plain":
        db = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
        db.autocommit = autocommit
    elif name == "psycopg plain":
        db = psycopg.connect(url, autocommit=autocommit)
    elif name == "psycopg async":
        db = await psycopg.AsyncConnection.connect(url, autocommit=autocommit)
    elif name == "asyncpg plain":
        db = await asyncpg.connect(url)
    else:
        create = aio.create_async_engine if "async" in kind.lower() else sqlalchemy.create_engine
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        engine = create(url.replace("postgresql:", f"postgresql+{driver}:"), **options)
        stack.push_async_callback(lambda: done(engine.dispose()))
        makers = {
            "Session": lambda: orm.Session(engine),
            "scoped": lambda: orm.scoped_session(orm.sessionmaker(engine)),
            "AsyncSession": lambda: aio.AsyncSession(engine),
            "async_scoped": lambda: aio.async_scoped_session(aio.async_sessionmaker(engine), lambda: 0),
        }
        db = makers[kind]() if kind in makers else await done(engine.connect())
    stack.push_async_callback(lambda: done(db.close()))
    return db


LAZY = [*SQLALCHEMY, "psycopg plain", "psycopg async", "psycopg2 plain"]


async def test_a_run_shares_the_fate_of_a_transaction_that_has_not_sent_its_begin(url):
    await stored(url)
    for name in LAZY:
        async with AsyncExitStack() as stack:
            db = await opened(stack, url, name)
            await done(perdure.enqueue(db, "clerk", "x", id=f"lost {name}"))
            await done(db.rollback())
            for _ in range(2):
                assert await done(perdure.enqueue(db, "clerk", LARGE, id=name)) == name
            with pytest.raises(Conflict):
                await done(perdure.enqueue(db, "clerk", "another", id=name))
            await done(db.commit())
    assert await stored(url) == sorted(LAZY)


@pytest.mark.slow
async def test_a_connection_in_no_transaction_is_refused_unless_that_is_meant(url):
    await stored(url)
    names = [*LAZY, "asyncpg plain"]
    for name in names:
        async with AsyncExitStack() as stack:
            db = await opened(stack, url, name, autocommit=True)
            with pytest.raises(InvalidInput, match="require_transaction=False"):
                await done(perdure.enqueue(db, "clerk", "x", id=f"refused {name}"))
            await done(perdure.enqueue(db, "clerk", "x", id=name, require_transaction=False))
    assert await stored(url) == sorted(names)


async def test_each_library_is_told_of_a_missing_schema(url):
    for name in LAZY:
        async with AsyncExitStack() as stack:
            with pytest.raises(ConfigError, match="perdure migrate"):
                await done(perdure.enqueue(await opened(stack, url, name), "clerk", "x"))


async def test_a_savepoint_takes_only_its_own_run_with_it(url):
    await stored(url)
    async with AsyncExitStack() as stack:
        session = await opened(stack, url, "asyncpg AsyncSession")
        async with session.begin():
            savepoint = await session.begin_nested()
            await perdure.enqueue(session, "clerk", "x", id="inner")
            await savepoint.rollback()
            await perdure.enqueue(session, "clerk", "x", id="outer")
    assert await stored(url) == ["outer"]


async def test_the_driver_connection_beneath_a_session_that_has_not_begun_is_refused(url):
    async with AsyncExitStack() as stack:
        db = await opened(stack, url, "asyncpg AsyncConnection")
        await db.begin()
        with pytest.raises(InvalidInput, match="give the Session or Connection itself"):
            await perdure.enqueue((await db.get_raw_connection()).driver_connection, "clerk", "x")


def test_a_session_on_another_database_is_refused():
    engine = sqlalchemy.create_engine("sqlite://")
    with closing(orm.Session(engine)) as session, pytest.raises(InvalidInput, match="to sqlite"):
        perdure.enqueue(session, "clerk", "x")
    engine.dispose()


DJANGO = """
import sys
from urllib.parse import urlsplit

if sys.argv[2] == "psycopg2":
    sys.modules["psycopg"] = None  # Django prefers psycopg 3 where it can import it
import perdure, pytest
from django.conf import settings
from django.db import connection, connections, transaction

url = urlsplit(sys.argv[1])
database = dict(NAME=url.path[1:], USER=url.username, PASSWORD=url.password, HOST=url.hostname, PORT=url.port)
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
assert connection.Database.__name__ == sys.argv[2]

with pytest.raises(perdure.InvalidInput, match="no transaction"):
    perdure.enqueue(connection, "clerk", "x", id="refused")
perdure.enqueue(connection, "clerk", "x", id="meant", require_transaction=False)
with pytest.raises(KeyError), transaction.atomic():
    perdure.enqueue(connection, "clerk", "x", id="rolled back")
    raise KeyError
with transaction.atomic():
    for each in (connection, connections["default"]):
        assert perdure.enqueue(each, "clerk", "100% large" * 10_000, id="committed") == "committed"
"""


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.slow
async def test_djangos_connection_in_and_out_of_atomic(url, driver):
    await stored(url)
    subprocess.run([sys.executable, "-c", DJANGO, url, driver], check=True)
    assert await stored(url) == ["committed", "meant"]


DJANGO_TOOL = """
import sys
from urllib.parse import urlsplit

import perdure
from django.conf import settings
from django.db import connection

url = urlsplit(sys.argv[1])
database = dict(NAME=url.path[1:], USER=url.username, PASSWORD=url.password, HOST=url.hostname, PORT=url.port)
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})

@perdure.tool(effect="read")
def query(sql: str) -> int:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]

@perdure.workflow
async def after_a_failover(ctx: perdure.Context) -> list[int]:
    try:
        await ctx.call(query, "SELECT pg_terminate_backend(pg_backend_pid())")
    except perdure.ToolFailed:
        return [await ctx.call(query, "SELECT pg_backend_pid()") for _ in range(2)]

first, second = perdure.run(after_a_failover, None, "memory://")
assert first != second, "An idle thread kept its connection."
"""


@pytest.mark.slow
async def test_a_tool_that_uses_django_gets_a_new_connection_after_one_has_broken(url):
    subprocess.run([sys.executable, "-c", DJANGO_TOOL, url], check=True)
