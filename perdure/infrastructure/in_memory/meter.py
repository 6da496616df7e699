"""Counters in a dict. No method awaits, so each is a transaction."""

from collections.abc import Sequence
from functools import partial
from heapq import heappop, heappush

from perdure.infrastructure.counters import Counter, charged
from perdure.infrastructure.in_memory.tables import MemoryTables
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.meter import Backlog, Charge, Excess


class InMemoryMeter:
    def __init__(self, tables: MemoryTables) -> None:
        self._tables = tables
        self._counters: dict[tuple[str, str], Counter] = {}
        self._ends: list[tuple[float, str, str]] = []

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        after = charged(charges, partial(self._live, now, tenant), partial(self._length, tenant))
        if isinstance(after, Excess):
            return after
        for key, counter in after.items():
            before = self._counters.pop((tenant, key), None)
            if counter.total > 0:
                self._counters[tenant, key] = counter
                if not before or before.expires != counter.expires:
                    heappush(self._ends, (counter.expires, tenant, key))
        while self._ends and self._ends[0][0] <= now:
            place = heappop(self._ends)[1:]
            if not self._live(now, *place):
                self._counters.pop(place, None)
        return None

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        return [counter.total if (counter := self._live(now, tenant, key)) else 0 for key in keys]

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        return self._length(tenant, backlog, limit)

    def _live(self, now: float, tenant: str, key: str) -> Counter | None:
        counter = self._counters.get((tenant, key))
        return counter if counter and counter.expires > now else None

    def _length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        if backlog.run_id is not None:
            unread = self._tables.unread.get((tenant, backlog.run_id), ())
            return min(limit, sum(each.subject.startswith(backlog.prefixes) for each in unread))
        owner = tenant if backlog.thread is None else AgentId(tenant, backlog.agent or "", backlog.thread)
        return min(limit, len(self._tables.backlogs.get(owner, ())))
