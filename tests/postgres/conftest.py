import asyncpg
import pytest

from tests.conftest import start_servers


@pytest.fixture
def durable_kind(request):
    return start_servers(request, "postgres")


@pytest.fixture
def url(database):
    return database["url"]


@pytest.fixture
async def sql(url):
    connection = await asyncpg.connect(url)
    yield connection
    connection.terminate()
