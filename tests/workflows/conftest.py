import pytest

from tests.conftest import start_servers


@pytest.fixture(params=["memory-kept", "memory-replayed", "sqlite-replayed", "postgres-kept"])
def mode(request):
    """A backend, and whether parked bodies are kept or every wait ends in a replay."""
    return request.param.split("-")


@pytest.fixture
def kind(request, mode):
    return start_servers(request, mode[0])


@pytest.fixture
def connect(mode, connect):
    def replaying(*agents, settings=None, **options):
        return connect(*agents, settings={"keep_parked": 0, **(settings or {})}, **options)

    return connect if mode[1] == "kept" else replaying
