"""From a name to an `EmbeddingClient`, and the client for servers that speak OpenAI's embeddings API."""

import asyncio
from collections.abc import Sequence
from typing import Any

from perdure.infrastructure.providers.local_embedder import DEFAULT, LocalEmbedder
from perdure.infrastructure.providers.resolve import resolve
from perdure.infrastructure.providers.served_model import ServedModel
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.llm.embedding import EmbeddingClient

SERVED = ("openai", "ollama", "openai-compatible")
MAX_CHARS = 8000
"""Texts are cut to this: about 2,000 tokens, which most embedding models take."""
FEWEST_CHARS = 250
"""While the server finds a text too long it is halved, down to this, which any model takes."""
BASE_SECONDS = 15
"""A query gives up after about this long, so that its turn can go on with what keywords find."""
SECONDS_PER_TEXT = 1
"""A batch gets longer, since a server without a GPU embeds its texts one by one."""


class ServedEmbedder:
    """An `EmbeddingClient` for a server that speaks OpenAI's embeddings API."""

    def __init__(self, model: str, server: ServedModel) -> None:
        self.model = model
        self._server = server

    async def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """One vector for each text, in order. Raises `ModelError`."""
        timeout_seconds = BASE_SECONDS + SECONDS_PER_TEXT * len(texts)
        try:
            async with asyncio.timeout(timeout_seconds):
                reply = await self._ask(texts, MAX_CHARS)
        except TimeoutError:
            raise ModelError(
                f"{self.model} gave no answer in {timeout_seconds} s.", "model_unavailable"
            ) from None
        try:
            items = sorted(reply["data"], key=lambda item: item.get("index") or 0)
            return [[float(value) for value in item["embedding"]] for item in items]
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ModelError(
                f"{self.model} gave no vectors. Check its base URL, and that it is an embedding model."
            ) from None

    async def _ask(self, texts: Sequence[str], most: int) -> Any:
        inputs = [text[:most] or " " for text in texts]  # OpenAI refuses an empty one
        try:
            return await self._server.post("/embeddings", {"model": self._server.name, "input": inputs})
        except ModelError as error:
            if error.code != "context_overflow" or (longest := max(map(len, inputs))) <= FEWEST_CHARS:
                raise
        return await self._ask(texts, longest // 2)


class NamedEmbedders:
    """The embedders of one runtime, each made on first use and then kept."""

    def __init__(self) -> None:
        self._clients: dict[str, EmbeddingClient] = {}
        self._servers: list[ServedModel] = []
        self._making = asyncio.Lock()

    async def named(self, name: str) -> EmbeddingClient:
        async with self._making:
            if name not in self._clients:
                self._clients[name] = await self._make(name)
        return self._clients[name]

    async def _make(self, name: str) -> EmbeddingClient:
        provider, _, model = name.partition(":")
        if provider == "local":
            return await asyncio.to_thread(LocalEmbedder, model.strip() or DEFAULT)
        if provider not in SERVED:
            raise ConfigError(
                f'The embedder {name!r} is not known. Write "local", or "provider:name", '
                f"where the provider is one of local, {', '.join(SERVED)}."
            )
        if not model.strip():
            raise ConfigError(f'The embedder {name!r} has no name of a model. Write "{provider}:NAME".')
        server = resolve(name)
        assert isinstance(server, ServedModel)
        self._servers.append(server)
        return ServedEmbedder(name, server)

    async def aclose(self) -> None:
        for server in self._servers:
            await server.aclose()
