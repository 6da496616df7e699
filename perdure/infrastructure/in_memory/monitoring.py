"""`Outbox` and `Census` over `MemoryTables`. No method awaits, so each is a transaction."""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from heapq import nsmallest

from perdure.infrastructure.in_memory.tables import MemoryTables
from perdure.kernel.runtime.census import Headcount, Total
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import SECONDS_PER_PRIORITY, RunRecord, Status


@dataclass
class InMemoryOutbox:
    _tables: MemoryTables

    def _all(self) -> list[Notice]:
        return [notice for of_run in self._tables.notices.values() for notice in of_run.values()]

    async def due(
        self, audience: str, now: float, agents: Set[str], others_by: float, limit: int
    ) -> Sequence[Notice]:
        found = (
            each
            for each in self._all()
            if each.audience == audience and each.due is not None and each.due <= now
            if each.agent in agents or each.due <= others_by
        )
        return nsmallest(limit, found, key=lambda each: (each.due, each.tenant, each.run_id, each.id))

    async def update(self, notice: Notice, attempts: int) -> bool:
        of_run = self._tables.notices.get((notice.tenant, notice.run_id), {})
        stored = of_run.get((notice.id, notice.audience))
        if stored is None or stored.due is None or stored.attempts != attempts:
            return False
        of_run[notice.id, notice.audience] = notice
        return True

    async def expire(self, before: float, limit: int) -> int:
        old = [each for each in self._all() if each.at < before][:limit]
        for each in old:
            del self._tables.notices[each.tenant, each.run_id][each.id, each.audience]
        return len(old)


@dataclass
class InMemoryCensus:
    _tables: MemoryTables
    _totals: dict[tuple[str, str, str], float] = field(default_factory=dict)

    async def count(self, tenant: str | None, limit: int) -> Sequence[Headcount]:
        groups: dict[tuple[str, Status, str], list[RunRecord]] = defaultdict(list)
        for owner, ids in self._tables.backlogs.items():
            if isinstance(owner, str) and tenant in (None, owner):
                for run in (self._tables.runs[owner, id] for id in ids):
                    if run.rank is not None or run.status in (Status.RUNNING, Status.BLOCKED):
                        groups[run.agent, run.status, run.code].append(run)
        return [Headcount(*group, len(runs), _since(runs)) for group, runs in groups.items()]

    async def oldest_request(self) -> float | None:
        tables = self._tables
        return min((tables.requests[key].opened_at for key in tables.open_requests), default=None)

    async def add(self, totals: Sequence[Total]) -> None:
        for each in totals:
            key = (each.name, each.agent, each.label)
            self._totals[key] = self._totals.get(key, 0) + each.value

    async def totals(self, name: str, limit: int) -> Sequence[Total]:
        return [Total(*key, value) for key, value in sorted(self._totals.items()) if key[0] == name][:limit]


def _since(runs: Sequence[RunRecord]) -> float | None:
    times = (run.rank + run.priority * SECONDS_PER_PRIORITY for run in runs if run.rank is not None)
    return min(times, default=None)
