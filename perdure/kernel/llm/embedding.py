"""Models that turn text into vectors."""

from collections.abc import Sequence
from typing import Protocol


class EmbeddingClient(Protocol):
    """A model that turns texts into vectors, for search by meaning."""

    @property
    def model(self) -> str:
        """The model's name. Vectors are compared only if they were made under the same name."""

    async def embed(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """One vector for each text, in order. Raises `ModelError`."""


class Embedders(Protocol):
    async def named(self, name: str) -> EmbeddingClient:
        """The client for a name such as "openai:text-embedding-3-small". Raises `ConfigError`."""
