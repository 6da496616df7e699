import pytest

from tests.capabilities.mcp.shop import Shop
from tests.conftest import fresh_database, start_servers


@pytest.fixture
async def shop():
    async with Shop().serving() as shop:
        yield shop


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"


@pytest.fixture
async def postgres(request, postgres_url, tmp_path):
    async with fresh_database(start_servers(request, "postgres"), tmp_path, brand_new=True) as database:
        yield database["url"]
