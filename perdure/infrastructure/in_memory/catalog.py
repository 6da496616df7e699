"""`Catalog` and `FailureCounts` over `MemoryTables`. No method yields, so each is a transaction."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from heapq import nlargest, nsmallest

from perdure.infrastructure.in_memory.tables import MemoryTables
from perdure.infrastructure.storage.links import TAG
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.catalog import Facet
from perdure.kernel.runtime.records import RunRecord, Status

_TROUBLED = (Status.FAILED, Status.BLOCKED)


@dataclass
class InMemoryCatalog:
    _tables: MemoryTables

    async def listed(
        self, tenant: str, facet: Facet, names: Set[str], before: tuple[float, str], since: float, limit: int
    ) -> Sequence[RunRecord]:
        ids = {id for name in names for id in self._ids(tenant, facet, name)}
        runs = (self._tables.runs[tenant, id] for id in ids)
        within = (run for run in runs if (since, "") <= (run.created_at, run.id) < before)
        return nlargest(limit, within, key=lambda run: (run.created_at, run.id))

    def _ids(self, tenant: str, facet: Facet, name: str) -> Iterable[str]:
        if facet is Facet.TAG:
            return self._tables.linked.get((tenant, TAG, name), ())
        if facet is Facet.CALLER:
            return self._tables.by_caller.get((tenant, name), ())
        if facet is Facet.CODE:
            return (run.id for run in self._runs(tenant) if run.status in _TROUBLED and run.code == name)
        return (run.id for run in self._runs(tenant) if ("", *run.lineage)[-2] == name)

    def _runs(self, tenant: str) -> Iterable[RunRecord]:
        return (run for run in self._tables.runs.values() if run.tenant == tenant)

    async def tagged(self, tenant: str, run_ids: Sequence[str], tags: Set[str]) -> Set[str]:
        return {id for tag in tags for id in run_ids if id in self._tables.linked.get((tenant, TAG, tag), ())}

    async def first_from(self, tenant: str, place: tuple[float, str]) -> str | None:
        places = ((run.created_at, run.id) for run in self._runs(tenant))
        first = min((each for each in places if each >= place), default=None)
        return first[1] if first else None

    async def set_codes(self, tenant: str, codes: Mapping[str, tuple[int, str]]) -> None:
        for id, (epoch, code) in codes.items():
            run = self._tables.run(tenant, id)
            if run and run.epoch == epoch and run.status in _TROUBLED:
                self._tables.update(run, code=code)

    async def unread(self, tenant: str, prefix: str, after: tuple[str, int], limit: int) -> Sequence[Message]:
        messages = (
            message
            for key, unread in self._tables.unread.items()
            if key[0] == tenant
            for message in unread
            if (message.run_id, message.number) > after and message.subject.startswith(prefix)
        )
        return nsmallest(limit, messages, key=lambda message: (message.run_id, message.number))


@dataclass
class InMemoryFailureCounts:
    _tables: MemoryTables

    async def count(self, tenant: str, agent: str | None, since: float) -> Mapping[str, int]:
        runs = self._tables.runs.values()
        failed = (run for run in runs if run.tenant == tenant and run.status is Status.FAILED)
        return Counter(run.code for run in failed if run.created_at >= since and agent in (None, run.agent))
