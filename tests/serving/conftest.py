import pytest


@pytest.fixture(autouse=True)
def quick_starts(cached_bytecode):
    pass
