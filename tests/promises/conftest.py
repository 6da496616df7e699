import pytest

from tests.conftest import start_servers


@pytest.fixture(params=["sqlite", "postgres"])
def durable_kind(request):
    return start_servers(request, request.param)


@pytest.fixture
def url(database):
    return database["url"]
