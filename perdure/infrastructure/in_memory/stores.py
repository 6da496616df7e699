"""Passages and vectors in dicts. No method awaits, so each is a transaction."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import islice

from perdure.infrastructure.in_memory.sealing import InMemorySealing
from perdure.kernel.storage.search import Match, Namespace, Passage, Vector


@dataclass
class _Shelf:
    passages: dict[str, Passage] = field(default_factory=dict)
    postings: dict[str, dict[str, float]] = field(default_factory=dict)
    sources: dict[str, set[str]] = field(default_factory=dict)
    models: dict[str, str] = field(default_factory=dict)

    def add(self, passage: Passage) -> None:
        self.drop(passage.id)
        self.passages[passage.id] = passage
        self.models[passage.id] = ""
        self.sources.setdefault(passage.source, set()).add(passage.id)
        for term, weight in passage.terms.items():
            self.postings.setdefault(term, {})[passage.id] = weight

    def drop(self, id: str) -> None:
        if not (passage := self.passages.pop(id, None)):
            return
        del self.models[id]
        self.sources[passage.source].remove(id)
        if not self.sources[passage.source]:
            del self.sources[passage.source]
        for term in passage.terms:
            del self.postings[term][id]
            if not self.postings[term]:
                del self.postings[term]


class InMemoryMemory:
    def __init__(self, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._shelves: defaultdict[Namespace, _Shelf] = defaultdict(_Shelf)

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        self._sealing.admit(passage.text for passage in passages)
        for passage in passages:
            self._shelves[space].add(passage)

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        self._sealing.admit(passage.text for passage in passages)
        await self.delete(space, await self.ids(space, source))
        await self.put(space, passages)

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        for id in ids:
            self._shelves[space].drop(id)

    async def clear(self, space: Namespace) -> None:
        self._shelves.pop(space, None)

    async def get(self, space: Namespace, ids: Sequence[str]) -> Sequence[Passage]:
        passages = self._shelves[space].passages
        return [passages[id] for id in set(ids) if id in passages]

    async def ids(self, space: Namespace, source: str) -> Sequence[str]:
        return list(self._shelves[space].sources.get(source, ()))

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        shelf = self._shelves[space]
        return {name: max(shelf.passages[id].version for id in ids) for name, ids in shelf.sources.items()}

    async def search(
        self, space: Namespace, terms: Sequence[str], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        shelf = self._shelves[space]
        worth: defaultdict[str, float] = defaultdict(float)
        count: Counter[str] = Counter()
        for term in sorted(set(terms) & shelf.postings.keys()):
            rarity = math.log(1 + len(shelf.passages) / len(shelf.postings[term]))
            count.update(shelf.postings[term].keys())
            for id, weight in shelf.postings[term].items():
                worth[id] += weight * rarity
        fitting = (id for id in worth if where.items() <= shelf.passages[id].metadata.items())
        best = nsmallest(limit, ((-worth[id] * count[id], id) for id in fitting))
        return [Match(id, -score) for score, id in best]

    async def unembedded(self, space: Namespace, model: str, limit: int) -> Sequence[Passage]:
        shelf = self._shelves[space]
        return list(islice((shelf.passages[id] for id, by in shelf.models.items() if by != model), limit))

    async def mark(self, space: Namespace, passages: Sequence[Passage], model: str) -> None:
        shelf = self._shelves[space]
        for passage in passages:
            if (stored := shelf.passages.get(passage.id)) and stored.text == passage.text:
                shelf.models[passage.id] = model


class InMemoryVectorStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        from perdure.infrastructure.storage import exact_search

        self._exact, self._sealing = exact_search, sealing
        self._spaces: defaultdict[Namespace, dict[str, tuple[str, bytes, Mapping[str, str]]]] = defaultdict(
            dict
        )

    async def put(self, space: Namespace, model: str, vectors: Sequence[Vector]) -> None:
        self._sealing.admit(vector.id for vector in vectors)
        self._spaces[space] |= {v.id: (model, self._exact.packed(v.values), v.metadata) for v in vectors}

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        for id in ids:
            self._spaces[space].pop(id, None)

    async def clear(self, space: Namespace) -> None:
        self._spaces.pop(space, None)

    async def search(
        self, space: Namespace, model: str, values: Sequence[float], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        query = self._exact.packed(values)
        rows = [
            (id, data)
            for id, (by, data, metadata) in self._spaces[space].items()
            if by == model and len(data) == len(query) and (not where or where.items() <= metadata.items())
        ]
        return self._exact.nearest(query, rows, limit)
