"""`Erasure` over `MemoryTables`. No method yields, so each is a transaction."""

from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from heapq import nsmallest

from perdure.infrastructure.in_memory.tables import MemoryTables
from perdure.infrastructure.storage import rules
from perdure.infrastructure.storage.links import PERSON
from perdure.kernel.runtime.erasure import Attribution


@dataclass
class InMemoryErasure:
    _tables: MemoryTables
    _clear_stores: Callable[[str, str, str], Awaitable[None]]

    async def runs_of(self, tenant: str, caller: str) -> Sequence[str]:
        own = self._tables.by_caller.get((tenant, caller), set())
        return sorted(own | self._tables.linked.get((tenant, PERSON, caller), set()))

    async def unattributed(self, tenant: str, unfinished_only: bool, after: str, limit: int) -> Sequence[str]:
        runs = (self._tables.runs[tenant, id] for id in self._tables.by_caller.get((tenant, None), ()))
        ids = (run.id for run in runs if run.id > after and not (unfinished_only and run.status.ended))
        return nsmallest(limit, ids)

    async def attribute(self, tenant: str, attributions: Mapping[str, Attribution]) -> None:
        rules.attribute(self._tables, tenant, attributions)

    async def tombstoned(self, tenant: str, digests: Sequence[bytes]) -> Set[bytes]:
        return {digest for digest in digests if (tenant, digest) in self._tables.tombstones}

    async def tenants(self, after: str, limit: int) -> Sequence[str]:
        return nsmallest(limit, {tenant for tenant, _ in self._tables.by_caller if tenant > after})

    async def clear(self, tenant: str, space: str, scope: str) -> None:
        await self._clear_stores(tenant, space, scope)

    async def scrub(self) -> None:
        """Nothing to do: memory has no write-ahead log that could keep erased rows."""

    async def sweep(self, tenant: str) -> None:
        """Nothing to do: memory has no cache or free pages that could keep erased rows."""
