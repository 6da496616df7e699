"""Embedders, by their names."""

import os
import sys

import pytest

from perdure import ConfigError
from tests.capabilities.test_memories import assistant, in_memory, recall, store
from tests.support.missing import missing
from tests.support.model_server import Status, model_server

KEY = "sk-very-secret"


@pytest.fixture
def server(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "OLLAMA_")):
            monkeypatch.delenv(name)
    with model_server() as server:
        for name in ("OPENAI_BASE_URL", "OPENAI_COMPATIBLE_BASE_URL", "OLLAMA_HOST"):
            monkeypatch.setenv(name, f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def vectors(*each):
    return Status(200, {"data": [{"index": n, "embedding": values} for n, values in enumerate(each)][::-1]})


def served(name="openai:small"):
    return in_memory(assistant(embedder=name, offer=0))


@pytest.mark.parametrize("provider", ["openai", "ollama", "openai-compatible"])
async def test_a_server_embeds_and_only_openai_gets_its_key(server, provider):
    server.answer(vectors([1, 0]), vectors([0.9, 0.1]))
    async with served(f"{provider}:small") as rt:
        await store(rt, "Has a dog")
        assert await recall(rt, "pet") == ["Has a dog"]
    request = server.requests[-1]
    assert (request.path, request.body) == ("/v1/embeddings", {"model": "small", "input": ["pet"]})
    assert request.headers["content-type"] == "application/json"
    assert request.headers.get("authorization") == (f"Bearer {KEY}" if provider == "openai" else None)


@pytest.mark.parametrize(
    "bad",
    [Status(401, {"error": {"message": f"Bad {KEY}"}}), Status(200, "<html>"), vectors([0, 0]), vectors()],
)
async def test_after_bad_answers_the_next_search_catches_up_in_the_order_of_the_indexes(server, caplog, bad):
    server.answer(bad, bad, vectors([1, 0]), vectors([1, 0], [0, 1]))
    async with served() as rt:
        await store(rt, "Has a dog")
        await store(rt, "Drives a van")
        assert await recall(rt, "pet") == ["Has a dog"]
    assert "The embedder failed" in caplog.text and KEY not in caplog.text


async def test_a_text_that_is_too_long_for_the_server_is_cut(server):
    server.answer(Status(400, {"error": {"message": "Over the maximum context length"}}), vectors([1, 0]))
    async with served() as rt:
        await store(rt, "x" * 3000)
    assert server.last["input"] == ["x" * 1500]


async def test_a_wrong_name_or_a_missing_package_fails_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for name, advice in [("anthropic:x", "one of local, openai"), ("local", r"\[embeddings\] extra")]:
        with pytest.raises(ConfigError, match=advice):
            async with served(name):
                pass


@pytest.fixture
def onnx():
    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        missing("The [embeddings] extra is not installed.")


async def test_a_folder_without_a_model_says_what_it_needs(onnx, tmp_path):
    with pytest.raises(ConfigError, match=r"tokenizer\.json and onnx/model\.onnx"):
        async with served(f"local:{tmp_path}"):
            pass


async def test_minilm_finds_a_memory_that_shares_no_word_with_the_query(onnx):
    async with served("local") as rt:
        for text in ("Has a golden retriever", "Is allergic to peanuts", "Works as a nurse", "word " * 700):
            await store(rt, text)
        assert (await recall(rt, "dog breed"))[0] == "Has a golden retriever"
        assert (await recall(rt, "which foods to avoid"))[0] == "Is allergic to peanuts"
        assert await recall(rt, "quarterly tax deadline") == []
