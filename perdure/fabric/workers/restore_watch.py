"""Notices that the database has lost what this process committed, as after a restore from a backup.

The runs in such a database look sound, and would make their `once` calls a second time. But a database goes
back to one moment, so if it has a commit, it has all earlier ones. And going back takes time, in which
nothing is committed. So it is enough to look for the last commit before each pause.

The worker looks before it takes up the runs of any claim. A run that it holds already needs no look: if the
database has lost any of that run's events, the fence refuses its next commit.
"""

import time
from typing import NamedTuple

from perdure.fabric.commands.restoring import latest_hold
from perdure.fabric.storage.register import EVERY_TENANT
from perdure.fabric.storage.store import Store, logger
from perdure.kernel.core.commands import command, in_tenant
from perdure.kernel.runtime.commit import Commit

PAUSE = 0.1
"""In seconds. No restore or failover is quicker, and a worker that is too busy to pause reads nothing."""


class _Mark(NamedTuple):
    tenant: str
    run_id: str
    seq: int


class RestoreWatch:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._marks: list[_Mark] = []
        """The last commit before each pause that has not been looked for, and the very last."""
        self._committed_at = 0.0
        self._hold_when_found: str | None = None
        self.has_found_loss = False
        """While this is true, the worker must perform no effect."""

    def on_committed(self, commit: Commit) -> None:
        """Told of the last commit in each transaction that has added events."""
        now = time.monotonic()
        mark = _Mark(commit.tenant, commit.run_id, commit.events[-1].seq)
        if self._marks and now - self._committed_at < PAUSE:
            self._marks[-1] = mark
        else:
            self._marks.append(mark)
        self._committed_at = now

    async def look(self) -> None:
        """Raises `Unavailable`."""
        marks = list(self._marks)
        has_paused = len(marks) > 1 or time.monotonic() - self._committed_at >= PAUSE
        if self.has_found_loss or not has_paused:
            return
        for mark in marks:
            if await self._is_lost(mark) and await self._is_lost_on_primary(mark):
                self._hold_when_found = await latest_hold(self._store)
                self.has_found_loss = True
                logger.error(
                    "The database is older than what this worker committed: event %d of run %s is gone, as "
                    "after a restore. Runs could repeat their effects, so it executes none until you run: %s",
                    mark.seq,
                    in_tenant(mark.run_id, mark.tenant),
                    command("restored", tenant=None),
                )
                return
        del self._marks[: max(len(marks) - 1, 0)]

    async def _is_lost(self, mark: _Mark) -> bool:
        if run := await self._store.backend.runs.get(mark.tenant, mark.run_id):
            return run.seq < mark.seq
        # Without tombstones, a lost run cannot be told from an erased one.
        return self._store.erasure is not None and not await self._store.is_erased(mark.tenant, mark.run_id)

    async def _is_lost_on_primary(self, mark: _Mark) -> bool:
        """A pooler may have led the read to a standby that lags. Such a node refuses even an empty write."""
        await self._store.backend.register.remove(EVERY_TENANT, "no such shelf", "", None)
        return await self._is_lost(mark)

    async def go_on_if_runs_are_held(self) -> None:
        if await latest_hold(self._store) != self._hold_when_found:
            self._marks.clear()
            self.has_found_loss = False
            logger.warning("The runs are held after the restore, so this worker goes on.")
