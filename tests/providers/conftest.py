import os

import pytest

from tests.providers.wires import WIRES, model_for
from tests.support.model_server import model_server

PREFIXES = ("ANTHROPIC_", "OPENAI_", "OLLAMA_", "OPENROUTER_", "GEMINI_")
PREFIXES += ("AWS_", "AZURE_", "GOOGLE_", "VERTEX_", "CLOUD_ML_")


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch, tmp_path):
    """A developer's own keys and URLs must not decide where a test's request goes."""
    for name in list(os.environ):
        if name.startswith(PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setattr("perdure.infrastructure.config.env_file.ENV_FILE", str(tmp_path / ".env"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Each cloud's library would look in the developer's files, and then ask a metadata address.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")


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
