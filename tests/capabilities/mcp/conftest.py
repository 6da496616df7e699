import pytest

from tests.capabilities.mcp.shop import Shop


@pytest.fixture
async def shop():
    async with Shop().serving() as shop:
        yield shop


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/runs.db"
