import os

import pytest

from tests.providers.wires import WIRES, model_for
from tests.support.model_server import model_server


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch, tmp_path):
    """A developer's own keys and URLs must not decide where a test's request goes."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "OLLAMA_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr("perdure.infrastructure.config.env_file.ENV_FILE", str(tmp_path / ".env"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with model_server() as server:
        yield server


@pytest.fixture(params=WIRES, ids=lambda wire: wire.provider)
def wire(request):
    return request.param


@pytest.fixture
async def model(wire, server):
    model = model_for(wire, server)
    yield model
    await model.aclose()
