import pytest

from tests.conftest import start_servers


@pytest.fixture(params=["memory", "postgres"])
def kind(request):
    """One codec serves every backend, so two of them are enough."""
    return start_servers(request, request.param)


@pytest.fixture
def connect(connect):
    """Every wait ends in a replay."""
    return lambda *agents, **options: connect(*agents, settings={"keep_parked": 0}, **options)
