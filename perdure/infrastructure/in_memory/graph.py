"""Edges in adjacency maps."""

from collections.abc import Sequence

from perdure.infrastructure.in_memory.sealing import InMemorySealing
from perdure.kernel.storage.graph import Edge


class InMemoryGraphStore:
    def __init__(self, sealing: InMemorySealing) -> None:
        self._sealing = sealing
        self._scopes: dict[tuple[str, str], dict[str, set[Edge]]] = {}

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        self._sealing.admit(edge.relation for edge in edges)
        at = self._scopes.setdefault((tenant, scope), {})
        for edge in edges:
            for name in (edge.subject, edge.object):
                at.setdefault(name, set()).add(edge)

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        at = self._scopes.get((tenant, scope), {})
        for edge in edges:
            for name in (edge.subject, edge.object):
                at.get(name, set()).discard(edge)

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        at = self._scopes.get((tenant, scope), {})
        return sorted({edge for name in names for edge in at.get(name, ())})[:limit]

    async def clear(self, tenant: str, scope: str) -> None:
        self._scopes.pop((tenant, scope), None)
