"""Edges in adjacency maps."""

from collections.abc import Sequence

from perdure.infrastructure.in_memory.sealing import InMemorySealing
from perdure.kernel.storage.graph import Edge


class InMemoryGraphStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._edges: dict[tuple[str, str, str], set[Edge]] = {}

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        self._sealing.admit(edge.relation for edge in edges)
        for edge in edges:
            for name in (edge.subject, edge.object):
                self._edges.setdefault((tenant, scope, name), set()).add(edge)

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        for edge in edges:
            for name in (edge.subject, edge.object):
                self._edges.get((tenant, scope, name), set()).discard(edge)

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        return sorted({edge for name in names for edge in self._edges.get((tenant, scope, name), ())})[:limit]
