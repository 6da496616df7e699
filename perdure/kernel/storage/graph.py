"""Facts as edges between names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True, order=True)
class Edge:
    """One fact of a graph, such as ("Ada", "works at", "Acme")."""

    subject: str
    relation: str
    object: str


class GraphStore(Protocol):
    """A set of edges for each `scope` of each tenant. Names are compared exactly."""

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        """Store all of the edges or none. Adding one twice is adding it once."""

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        """Remove those of the edges that are stored."""

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        """Up to `limit` different edges that have one of the names at either end, in any order."""


class ClearableGraphStore(GraphStore, Protocol):
    """A graph store from which `forget` can erase a person, when an augment has it as `store=`."""

    async def clear(self, tenant: str, scope: str) -> None:
        """Remove all of the scope's edges."""
