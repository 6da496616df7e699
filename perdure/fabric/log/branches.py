"""Leaves out of a thread's history the runs that a rewind has replaced.

History is read newest first, so a rewind's first event is met before the runs that it replaces. That event
names only the first of them. The other rewinds of that run are known by their own first events, since one
may have come and gone while this one's client was preparing it.
"""

import math

from perdure.fabric.log.events import Replaced
from perdure.fabric.storage.store import Store
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.storage.history import HistoryEntry


class ReplacedRuns:
    def __init__(self, store: Store, tenant: str) -> None:
        self._store = store
        self._tenant = tenant
        self.from_turn = math.inf
        """No run with an earlier turn is replaced."""
        self._runs: set[str] = set()
        self._looked_at: set[str] = set()

    def add(self, replaced: Replaced) -> None:
        self._runs.update(replaced["runs"])
        self.from_turn = min(self.from_turn, replaced["turn"])

    async def hides(self, item: HistoryEntry) -> bool:
        """A summary from between a run and its rewind goes too, as it may tell of that run."""
        run_id = item.run_id
        if run_id not in self._runs and run_id not in self._looked_at:
            self._looked_at.add(run_id)
            for first in await self._store.events.read(self._tenant, run_id, 0, 1):
                start = await self._store.data(self._tenant, run_id, first)
                if "rewind" in start and start["rewind"]["first"] in self._runs:
                    self._runs.add(run_id)
        return run_id in self._runs or item.entry.kind == Kind.CONTEXT_SUMMARIZED
