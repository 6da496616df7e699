"""PostgreSQL and Redis for tests, as a pytest plugin.

Each comes from the first source that can give it: PERDURE_TEST_POSTGRES_URL or PERDURE_TEST_REDIS_URL,
a Docker engine, conda-forge. `python -m tests.support.services` serves both by hand.
"""

import asyncio
import os
import secrets
import signal
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from urllib.parse import urlsplit

import asyncpg
import pytest

from tests.support.servers import POSTGRES_SETTINGS, PgBouncer, Postgres, Redis

__all__ = ["PgBouncer", "Postgres", "Redis", "new_database", "postgres_service", "redis_service"]


@pytest.fixture(scope="session")
def postgres_url():
    """A server that tests share, as a role that may create databases."""
    with postgres_service() as url:
        yield url
        for spare in _SPARE.pop(url, ()):
            asyncio.run(_drop(url, spare))


@pytest.fixture(scope="session")
def redis_url():
    """A server that tests share."""
    with redis_service() as url:
        yield url


@asynccontextmanager
async def new_database(postgres_url):
    """The URL of an empty database, which is dropped afterwards even if clients are still connected."""
    url = await _create(postgres_url)
    try:
        yield url
    finally:
        await _drop(postgres_url, url)


_SPARE = {}
"""For each server, the databases that this process has used and emptied."""

_EMPTY = """DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'perdure' LOOP
        EXECUTE CASE name WHEN 'meta' THEN 'UPDATE perdure.meta SET identity = gen_random_uuid()'
            ELSE format('DELETE FROM perdure.%I', name) END;
    END LOOP;
    FOR name IN SELECT format('%I ON %s', tgname, tgrelid::regclass) FROM pg_trigger
        WHERE tgname ^@ 'sealed_'
    LOOP
        EXECUTE 'DROP TRIGGER ' || name;
    END LOOP;
END $$"""


@asynccontextmanager
async def emptied_database(postgres_url):
    """The URL of a database with no rows, which may have our schema. That is far quicker than a new one."""
    spare = _SPARE.setdefault(postgres_url, [])
    url = spare.pop() if spare else await _create(postgres_url)
    try:
        yield url
    finally:
        spare.append(url)
        await _execute(url, _EMPTY)


async def _create(postgres_url):
    name = f"perdure_test_{secrets.token_hex(8)}"
    await _execute(postgres_url, f"CREATE DATABASE {name} TEMPLATE template0")
    parts = urlsplit(postgres_url)
    # Not geturl(), which drops the slashes of a URL without a host.
    return f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}".removesuffix("?")


async def _drop(postgres_url, url):
    await _execute(postgres_url, f"DROP DATABASE {urlsplit(url).path[1:]} WITH (FORCE)")


async def _execute(url, statement):
    # A connection for each statement, because the test may restart the server in between.
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


def postgres_service():
    return _first_source("PERDURE_TEST_POSTGRES_URL", _postgres_container, Postgres)


def redis_service():
    return _first_source("PERDURE_TEST_REDIS_URL", _redis_container, Redis)


@contextmanager
def _first_source(variable, container, server):
    if url := os.environ.get(variable):
        yield url
    elif _docker_answers():
        with container() as url:
            yield url
    else:
        with server() as running:
            yield running.url


def _docker_answers():
    from docker.errors import DockerException
    from testcontainers.core.docker_client import DockerClient

    with suppress(DockerException, OSError), closing(DockerClient(timeout=5).client) as client:
        # The ports are published on the engine's loopback, so a remote engine is of no use.
        return client.api.base_url == "http+docker://localhost" and client.ping()
    return False


@contextmanager
def _postgres_container():
    from testcontainers.community.postgres import PostgresContainer

    container = PostgresContainer(
        "pgvector/pgvector:pg18", username="postgres", password="postgres", dbname="postgres"
    )
    container.with_command(["postgres", *(f"--{name}={value}" for name, value in POSTGRES_SETTINGS.items())])
    with _on_loopback(container):
        yield f"postgresql://postgres:postgres@127.0.0.1:{container.get_exposed_port(5432)}/postgres"


@contextmanager
def _redis_container():
    from testcontainers.community.redis import RedisContainer

    with _on_loopback(RedisContainer("redis:8")) as container:
        yield f"redis://127.0.0.1:{container.get_exposed_port(6379)}/0"


def _on_loopback(container):
    container.ports = dict.fromkeys(container.ports, ("127.0.0.1", None))
    return container


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), postgres_service() as postgres, redis_service() as redis:
            print(f"export PERDURE_TEST_POSTGRES_URL={postgres}")
            print(f"export PERDURE_TEST_REDIS_URL={redis}")
            print("# Ctrl-C stops them.", flush=True)
            signal.pause()
    except (pytest.skip.Exception, pytest.fail.Exception) as error:
        sys.exit(error.msg)


if __name__ == "__main__":
    main()
