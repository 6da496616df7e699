"""Memories, vectors, graph and tasks, in dicts. No method yields to the loop, so each is a transaction."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import nsmallest
from itertools import islice

from perdure.infrastructure.in_memory.sealing import InMemorySealing
from perdure.kernel.core.identity import AgentId
from perdure.kernel.storage.graph import Edge
from perdure.kernel.storage.search import Match, Namespace, Passage, Vector
from perdure.kernel.storage.tasks import Task, TaskStatus


@dataclass
class _Index:
    """The passages of one namespace, indexed by term and by source, with the model that embedded each."""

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
        self._indexes: defaultdict[Namespace, _Index] = defaultdict(_Index)

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        self._sealing.admit(passage.text for passage in passages)
        for passage in passages:
            self._indexes[space].add(passage)

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        self._sealing.admit(passage.text for passage in passages)
        await self.delete(space, await self.ids(space, source))
        await self.put(space, passages)

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        for id in ids:
            self._indexes[space].drop(id)

    async def clear(self, space: Namespace) -> None:
        self._indexes.pop(space, None)

    async def get(self, space: Namespace, ids: Sequence[str]) -> Sequence[Passage]:
        passages = self._indexes[space].passages
        return [passages[id] for id in set(ids) if id in passages]

    async def ids(self, space: Namespace, source: str) -> Sequence[str]:
        return list(self._indexes[space].sources.get(source, ()))

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        index = self._indexes[space]
        return {name: max(index.passages[id].version for id in ids) for name, ids in index.sources.items()}

    async def search(
        self, space: Namespace, terms: Sequence[str], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        index = self._indexes[space]
        worth: defaultdict[str, float] = defaultdict(float)
        count: Counter[str] = Counter()
        for term in sorted(set(terms) & index.postings.keys()):
            rarity = math.log(1 + len(index.passages) / len(index.postings[term]))
            count.update(index.postings[term].keys())
            for id, weight in index.postings[term].items():
                worth[id] += weight * rarity
        fitting = (id for id in worth if where.items() <= index.passages[id].metadata.items())
        best = nsmallest(limit, ((-worth[id] * count[id], id) for id in fitting))
        return [Match(id, -score) for score, id in best]

    async def unembedded(self, space: Namespace, model: str, limit: int) -> Sequence[Passage]:
        index = self._indexes[space]
        return list(islice((index.passages[id] for id, by in index.models.items() if by != model), limit))

    async def mark(self, space: Namespace, passages: Sequence[Passage], model: str) -> None:
        index = self._indexes[space]
        for passage in passages:
            if (stored := index.passages.get(passage.id)) and stored.text == passage.text:
                index.models[passage.id] = model


class InMemoryVectorStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        from perdure.infrastructure.storage import exact_search

        self._exact = exact_search
        self._sealing = sealing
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


class InMemoryGraphStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._scopes: dict[tuple[str, str], dict[str, set[Edge]]] = {}

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        self._sealing.admit(edge.relation for edge in edges)
        edges_at = self._scopes.setdefault((tenant, scope), {})
        for edge in edges:
            for name in (edge.subject, edge.object):
                edges_at.setdefault(name, set()).add(edge)

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        edges_at = self._scopes.get((tenant, scope), {})
        for edge in edges:
            for name in (edge.subject, edge.object):
                edges_at.get(name, set()).discard(edge)

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        edges_at = self._scopes.get((tenant, scope), {})
        return sorted({edge for name in names for edge in edges_at.get(name, ())})[:limit]

    async def clear(self, tenant: str, scope: str) -> None:
        self._scopes.pop((tenant, scope), None)


@dataclass
class _Row:
    run_id: str
    key: str
    task: Task


class InMemoryTaskStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._boards: dict[AgentId, dict[int, _Row]] = {}
        self._threads: dict[tuple[str, str], AgentId] = {}

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        self._sealing.admit([title])
        board = self._boards.setdefault(thread, {})
        if same := [id for id, row in board.items() if row.key == key]:
            return same[0]
        if sum(row.task.status.open for row in board.values()) >= limit:
            return None
        id = max(board, default=0) + 1
        board[id] = _Row(run_id, key, Task(id, title))
        self._threads[thread.tenant, run_id] = thread
        return id

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        if row := self._boards.get(thread, {}).get(id):
            row.task = replace(row.task, status=status)
        return row is not None

    async def board(self, thread: AgentId) -> Sequence[Task]:
        return [row.task for row in self._boards.get(thread, {}).values()]

    def erase(self, tenant: str, run_ids: Sequence[str]) -> None:
        erased = set(run_ids)
        for thread in {each for run_id in erased if (each := self._threads.pop((tenant, run_id), None))}:
            board = self._boards.pop(thread)
            if kept := {id: row for id, row in board.items() if row.run_id not in erased}:
                self._boards[thread] = kept
