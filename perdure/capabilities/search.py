"""Keyword, vector and hybrid search over passages, for memories and documents alike."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from perdure.agents import searches
from perdure.capabilities.words import query_terms, weighted
from perdure.kernel.core.errors import ConfigError, InvalidInput, ModelError
from perdure.kernel.core.host import Host
from perdure.kernel.llm.embedding import Embedders, EmbeddingClient
from perdure.kernel.runtime.sealing import StoreSealer
from perdure.kernel.storage.search import Match, Memory, Namespace, Passage, Vector, VectorStore
from perdure.text import storable

log = logging.getLogger("perdure.search")

Mode = Literal["keyword", "vector", "hybrid"]

MAX_QUERY = 4000
"""In characters. A whole message may be the query, and embedders refuse long input."""
MAX_KEY_BYTES = 1000
"""The longest id or source, so that it fits in a PostgreSQL index."""
_BATCH = 64
"""Passages in one request to an embedder, which is within what servers accept."""
_CATCH_UP = 256
"""The most passages that one search waits to have embedded."""
_CANDIDATES = 40
"""The matches taken from each ranking, so that one which is middling in both can still win."""


class Hit(NamedTuple):
    passage: Passage
    score: float
    """From 0 to 1. It orders the hits of one search, and means nothing outside it."""
    similarity: float | None = None
    """Its cosine with the query, if it matched by meaning."""
    keyword_score: float | None = None
    """What its words scored, if it matched by them."""


def note_search(source: searches.Source, hits: Sequence[Hit]) -> None:
    """Record how a search went, for the figures of retrieval. `hits` are those that the model is shown."""
    best = {}
    for score in ("similarity", "keyword_score"):
        if values := [value for hit in hits if (value := getattr(hit, score)) is not None]:
            best[score] = round(float(max(values)), 4)
    searches.note({"source": source, "found": len(hits), "best": best})


def check_embedder(embedder: object) -> None:
    if not (embedder is None or isinstance(embedder, str) or hasattr(embedder, "embed")):
        raise ConfigError(f'embedder= takes a name such as "local", or an EmbeddingClient, not {embedder!r}.')


@dataclass(frozen=True)
class Index:
    """Passages, and their vectors if there is an embedder.

    Passages are stored first and vectors follow them, so an embedder that is down or new loses nothing.
    """

    memory: Memory
    vectors: VectorStore | None = None
    embedder: EmbeddingClient | None = None

    @classmethod
    async def open(
        cls,
        host: Host,
        embedder: str | EmbeddingClient | None = None,
        memory: Memory | None = None,
        vectors: VectorStore | None = None,
    ) -> "Index":
        """An index over the given stores, or else the runtime's. Cheap enough to open for each call."""
        if memory or vectors:
            sealer = await host.store(StoreSealer)
            memory = memory and sealer.sealed(Memory, memory)
            vectors = vectors and sealer.sealed(VectorStore, vectors)
        memory = memory or await host.store(Memory)
        if embedder is None:
            return cls(memory, vectors)
        if isinstance(embedder, str):
            embedder = await (await host.store(Embedders)).named(embedder)
        return cls(memory, vectors or await host.store(VectorStore), embedder)

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        ready = await asyncio.to_thread(_prepared, passages)
        await self.memory.put(space, ready)
        await self._try_to_embed(space, ready)

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        """Make these the only passages of `source`. With none, the source is deleted."""
        ready = await asyncio.to_thread(_prepared, [replace(each, source=source) for each in passages])
        if self.vectors:
            await self.vectors.delete(space, await self.memory.ids(space, source))
        await self.memory.replace(space, source, ready)
        await self._try_to_embed(space, ready)

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        if self.vectors:
            await self.vectors.delete(space, ids)
        await self.memory.delete(space, ids)

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        """Each source, with the `version` of its passages."""
        return await self.memory.sources(space)

    async def search(
        self,
        space: Namespace,
        query: str,
        limit: int = 5,
        *,
        mode: Mode = "hybrid",
        min_similarity: float = 0.0,
    ) -> list[Hit]:
        """The best hits first. A hybrid search goes by keywords alone if no embedder works."""
        query = storable(query[:MAX_QUERY])
        wanted = max(limit, _CANDIDATES)
        by_words: Sequence[Match] = ()
        by_meaning: Sequence[Match] = ()
        if mode != "vector" and (terms := query_terms(query)):
            by_words = await self.memory.search(space, terms, wanted, {})
        if mode != "keyword" and query.strip():
            try:
                near = await self._nearest(space, query, wanted)
                by_meaning = [match for match in near if match.score > min_similarity]
            except ModelError as error:
                if mode == "vector":
                    raise
                log.warning("The embedder failed, so this search goes by keywords alone: %s", error)
        scores = _fused([by_words, by_meaning])
        similarity = {match.id: match.score for match in by_meaning}
        keyword_score = {match.id: match.score for match in by_words}
        # A vector can outlive its passage, so the cut to `limit` comes after the reading.
        hits = [
            Hit(each, scores[each.id], similarity.get(each.id), keyword_score.get(each.id))
            for each in await self.memory.get(space, list(scores))
        ]
        return sorted(hits, key=lambda hit: (-hit.score, hit.passage.id))[:limit]

    async def catch_up(self, space: Namespace) -> int:
        """Embed every passage that today's model has not, and give their number. Raises `ModelError`."""
        if not self.embedder:
            return 0
        model, _ = await self._embed(["a"])
        done = 0
        while behind := await self.memory.unembedded(space, model, _CATCH_UP):
            await self._store_vectors(space, behind, model)
            done += len(behind)
        return done

    async def _nearest(self, space: Namespace, query: str, limit: int) -> Sequence[Match]:
        if not (self.embedder and self.vectors):
            return []
        model, [values] = await self._embed([query])
        if behind := await self.memory.unembedded(space, model, _CATCH_UP):
            log.warning(
                "%s passages have no vector from %s, as the embedder is new or was down. Embedding %s now.",
                "Some" if len(behind) == _CATCH_UP else len(behind),
                model,
                len(behind),
            )
            await self._try_to_embed(space, behind)
        return await self.vectors.search(space, model, values, limit, {})

    async def _try_to_embed(self, space: Namespace, passages: Sequence[Passage]) -> None:
        try:
            await self._store_vectors(space, passages)
        except ModelError as error:
            log.warning("The embedder failed. The text is stored, and a later search embeds it: %s", error)

    async def _store_vectors(self, space: Namespace, passages: Sequence[Passage], expected: str = "") -> None:
        if not (self.embedder and self.vectors):
            return
        for start in range(0, len(passages), _BATCH):
            batch = passages[start : start + _BATCH]
            model, made = await self._embed([passage.text for passage in batch])
            if expected and model != expected:
                raise ModelError(f"The embedder changed from {expected} to {model} while it was in use.")
            vectors = [Vector(p.id, values, p.metadata) for p, values in zip(batch, made, strict=True)]
            await self.vectors.put(space, model, vectors)
            await self.memory.mark(space, batch, model)

    async def _embed(self, texts: Sequence[str]) -> tuple[str, Sequence[Sequence[float]]]:
        """A label for the model, and the vectors. The label has their length, as servers can swap models."""
        assert self.embedder
        made = await self.embedder.embed(texts)
        lengths = {len(values) for values in made}
        if len(made) != len(texts) or len(lengths) != 1 or not all(map(_usable, made)):
            raise ModelError(
                f"{self.embedder.model} did not give one finite, non-zero vector of one length for each text."
            )
        return f"{self.embedder.model}/{lengths.pop()}", made


def _usable(values: Sequence[float]) -> bool:
    return 0 < math.hypot(*values) < math.inf


def _prepared(passages: Sequence[Passage]) -> list[Passage]:
    for key in (key for passage in passages for key in (passage.id, passage.source)):
        if key != storable(key) or len(key.encode()) > MAX_KEY_BYTES:
            raise InvalidInput(
                f"The name {key[:80]!r} is not text of up to {MAX_KEY_BYTES} bytes. Change it."
            )
    return [
        replace(
            passage,
            text=storable(passage.text),
            metadata={storable(key): storable(value) for key, value in passage.metadata.items()},
            terms=passage.terms or weighted(passage.text),
        )
        for passage in {passage.id: passage for passage in passages}.values()
    ]


def _fused(rankings: Sequence[Sequence[Match]]) -> dict[str, float]:
    """The mean of each score as a share of its ranking's best. Ranks alone would hide how far ahead it is."""
    filled = [ranking for ranking in rankings if ranking]
    scores: defaultdict[str, float] = defaultdict(float)
    for ranking in filled:
        for match in ranking:
            scores[match.id] += match.score / (ranking[0].score or 1) / len(filled)
    return scores
