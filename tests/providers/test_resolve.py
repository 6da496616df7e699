"""Models named by a string, and settings that cannot work."""

import os
import subprocess
import sys

import pytest

import perdure
from perdure.infrastructure.providers.anthropic import AnthropicModel, Price
from perdure.infrastructure.providers.resolve import resolve
from perdure.kernel.core.errors import ConfigError
from tests.providers.wires import CHAT, KEY, ask, configure


async def test_a_name_with_colons_reaches_the_server_that_the_environment_names(wire, server, monkeypatch):
    configure(monkeypatch, wire, server)
    server.answer(wire.reply("Hi"))
    await ask(resolve(f"{wire.provider}:ft:base:7b"))
    assert server.last["model"] == "ft:base:7b"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert "//" not in server.requests[0].path


async def test_a_named_model_finds_its_key_and_server_in_the_env_file(wire, server, tmp_path):
    prefix, agent = wire.provider.upper().replace("-", "_"), perdure.Agent("a", model=f"{wire.provider}:m")
    lines = f"not ours\n{prefix}_BASE_URL={server.url}{wire.suffix}\n{prefix}_API_KEY"
    (tmp_path / ".env").write_text(f"{lines}={KEY}")
    server.answer(wire.reply("Hi"))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "Hello") == "Hi"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert f"{prefix}_API_KEY" not in os.environ
    (tmp_path / ".env").write_text(f"{lines}: {KEY}")
    with pytest.raises(ConfigError, match="line 3, cannot be read"):
        resolve(f"{wire.provider}:m")


@pytest.mark.parametrize("provider", ["openai-compatible", "ollama"])
@pytest.mark.parametrize("own_key", ["", KEY])
async def test_a_compatible_server_gets_no_secret_that_is_meant_for_another(
    server, monkeypatch, provider, own_key
):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "SECRET")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: SECRET\nauthorization: Bearer SECRET")
    monkeypatch.setenv("OPENAI_COMPATIBLE_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_COMPATIBLE_API_KEY", own_key)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    server.answer(CHAT.reply("Hi"))
    await ask(resolve(f"{provider}:qwen3:8b"))
    headers = server.requests[0].headers
    assert "SECRET" not in str(headers)
    assert headers.get("authorization") == (f"Bearer {KEY}" if own_key and provider != "ollama" else None)


async def test_ollama_is_free(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url.removeprefix("http://"))
    server.answer(CHAT.reply("Hi"))
    assert (await ask(resolve("ollama:qwen3:8b"))).usage.cost == 0


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        (":8000", "http://127.0.0.1:8000/v1"),
        ("box.test", "http://box.test:11434/v1"),
        ("[::1]", "http://[::1]:11434/v1"),
        ("https://box.test/ollama/", "https://box.test/ollama/v1"),
        ("http://box.test:1/v1", "http://box.test:1/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert repr(url) in repr(resolve("ollama:qwen3"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gpt-5.5", "provider:name"),
        ("", "provider:name"),
        ("antropic:claude", "anthropic, openai, ollama, openai-compatible"),
        ("openai: ", "openai:NAME"),
        ("anthropic:claude", "Set ANTHROPIC_API_KEY"),
        ("openai:gpt", "Set OPENAI_API_KEY"),
        ("openai-compatible:llama", "Set OPENAI_COMPATIBLE_BASE_URL"),
    ],
)
def test_a_model_that_cannot_be_resolved_says_what_to_do(name, advice):
    with pytest.raises(ConfigError, match=advice):
        resolve(name)


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "ann:hunter2@box.test"},
        {"base_url": "ftp://ann:hunter2@box.test"},
        {"base_url": "http://ann:hunter2/x@box.test"},
        {"base_url": "http://ann:12/hunter2@box.test"},
        {"base_url": "http://box.test/v1?key=hunter2"},
        {"api_key": "hunter2\nmore"},
        {"api_key": "\u201chunter2\u201d"},
        {"price": (1, 2)},
        {"timeout": -1},
    ],
)
def test_a_setting_that_cannot_work_is_refused_without_quoting_a_secret(settings):
    with pytest.raises(ConfigError) as caught:
        AnthropicModel("claude", **{"api_key": KEY} | settings)
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize("value", [-1, float("nan"), "3", None])
def test_a_price_must_be_a_number_from_zero_up(value):
    with pytest.raises(ConfigError, match="million tokens"):
        Price(value, 1)


@pytest.mark.parametrize(("provider", "extra"), [("anthropic",) * 2, ("openai",) * 2, ("ollama", "openai")])
def test_a_missing_sdk_names_the_extra_that_installs_it(monkeypatch, provider, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ConfigError, match=rf"its \[{extra}\] extra"):
        resolve(f"{provider}:name")


def test_resolving_a_model_imports_no_sdk():
    code = (
        "import sys; from perdure.infrastructure.providers.resolve import resolve; resolve('ollama:x');"
        "assert not sys.modules.keys() & {'anthropic', 'openai', 'genai_prices', 'httpx2'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
