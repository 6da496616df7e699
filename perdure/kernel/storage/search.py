"""Text that is found again by its words or by its meaning: memories, and the chunks of documents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Namespace:
    """What one search covers. Nothing in one namespace shows in another, or changes its ranking."""

    tenant: str
    name: str

    def __iter__(self) -> Iterator[str]:
        return iter((self.tenant, self.name))


@dataclass(frozen=True, slots=True)
class Passage:
    """A piece of text that a search can find, such as a memory or a part of a document."""

    id: str
    text: str
    metadata: Mapping[str, str] = field(default_factory=dict)
    source: str = ""
    """Where the passage came from, such as its file. The passages of one source are replaced together."""
    version: str = ""
    """The version of the source, such as the file's digest."""
    terms: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    """The words that find the passage, each with a weight. A store need not give them back."""


@dataclass(frozen=True, slots=True)
class Vector:
    """The embedding of the passage with this id, and the metadata that a search can filter by."""

    id: str
    values: Sequence[float]
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Match:
    """The id of something that a search has found. A higher `score` is a better match."""

    id: str
    score: float


class Memory(Protocol):
    """Passages, with keyword search. Each write is whole or absent, and ids in one write differ."""

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        """Store the passages. Each replaces any with its id, and counts as not embedded."""

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        """Delete the passages of that source, and put these."""

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        """Remove the passages with these ids."""

    async def get(self, space: Namespace, ids: Sequence[str]) -> Sequence[Passage]:
        """The passages with these ids that exist, in any order."""

    async def ids(self, space: Namespace, source: str) -> Sequence[str]:
        """The ids of one source's passages, in any order."""

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        """Each source that has a passage, with its greatest version."""

    async def search(
        self, space: Namespace, terms: Sequence[str], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        """The passages with any of the terms and all of `where` in their metadata, by falling score, then id.

        A term that `n` of the namespace's `N` passages have is worth its weight times `ln(1 + N / n)`. The
        score is the worth of the terms that match, times their number.
        """

    async def unembedded(self, space: Namespace, model: str, limit: int) -> Sequence[Passage]:
        """Up to `limit` passages that are not marked as embedded with this model."""

    async def mark(self, space: Namespace, passages: Sequence[Passage], model: str) -> None:
        """Mark the passages as embedded. One that is gone, or whose text has changed, is left as it is."""


class VectorStore(Protocol):
    """Keeps vectors, and finds the nearest, for search by meaning."""

    async def put(self, space: Namespace, model: str, vectors: Sequence[Vector]) -> None:
        """Store vectors of one length. Each replaces any with its id, of whichever model."""

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        """Remove the vectors with these ids."""

    async def search(
        self, space: Namespace, model: str, values: Sequence[float], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        """The nearest vectors of that model and length with all of `where` in their metadata.

        They go by falling cosine. The search may be approximate.
        """
