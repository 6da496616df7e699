import gc
import os
import uuid
from contextlib import asynccontextmanager

import pytest

import perdure
from perdure.infrastructure.extras import warn_once
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing import ManualClock
from tests.support.fleet import Fleet

pytest_plugins = ["tests.support.bytecode", "tests.support.selection", "tests.support.services"]

KINDS = ["memory", "sqlite", "postgres", "redis"]
"""The last is PostgreSQL with Redis."""
DURABLE = KINDS[1:]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports modules that last, and each full garbage collection would walk all their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PERDURE_", "OTEL_")) and not name.startswith("PERDURE_TEST_"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    warn_once.cache_clear()


@pytest.fixture
def own_log(caplog):
    """`caplog`, without what the garbage of earlier tests may log as it is collected."""
    gc.collect()
    return caplog


SERVERS = {}


def start_servers(request, kind):
    for server in {"postgres": ["postgres"], "redis": ["postgres", "redis"]}.get(kind, []):
        SERVERS[server] = request.getfixturevalue(f"{server}_url")
    return kind


@asynccontextmanager
async def fresh_database(kind, folder, *, brand_new=False):
    """The settings that name an empty database."""
    from tests.support.services import emptied_database, new_database

    if kind in ("memory", "sqlite"):
        yield {"url": "memory://" if kind == "memory" else f"sqlite:///{folder}/{uuid.uuid4().hex}.db"}
    else:
        async with (new_database if brand_new else emptied_database)(SERVERS["postgres"]) as url:
            yield {"url": url, **({"redis": SERVERS["redis"]} if kind == "redis" else {})}


@asynccontextmanager
async def fresh_backend(kind, folder):
    async with fresh_database(kind, folder) as database, open_backend(**database) as backend:
        yield backend


@pytest.fixture(params=KINDS)
def kind(request):
    return start_servers(request, request.param)


@pytest.fixture
async def backend(kind, tmp_path):
    async with fresh_backend(kind, tmp_path) as backend:
        yield backend


@pytest.fixture
async def connect(kind, tmp_path):
    """Call it with agents. Every call in one test reaches the same database."""
    async with fresh_database(kind, tmp_path) as database:
        if kind == "memory":
            async with open_backend("memory://") as shared:
                database = {"url": shared}

        def connect(*agents, settings=None, **options):
            return perdure.connect(
                **database, agents=agents, settings={"poll": 0.05, **(settings or {})}, **options
            )

        yield connect


@pytest.fixture(params=DURABLE)
def durable_kind(request):
    return start_servers(request, request.param)


@pytest.fixture
async def database(durable_kind, tmp_path):
    """The settings of a database that several processes can share."""
    async with fresh_database(durable_kind, tmp_path, brand_new=True) as database:
        yield database


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def fleet(database, tmp_path):
    fleet = Fleet(tmp_path, database)
    yield fleet
    fleet.close()


@pytest.fixture
async def client(database):
    async with perdure.connect(**database, worker=False, settings={"poll": 0.05}) as rt:
        yield rt
