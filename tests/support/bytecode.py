import os

import pytest


@pytest.fixture
def cached_bytecode(monkeypatch, pytestconfig):
    """Compiling everything again for each process would double the time of the tests that start them."""
    if os.environ.get("PYTHONDONTWRITEBYTECODE") and hasattr(pytestconfig, "cache"):
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(pytestconfig.cache.mkdir("bytecode")))
