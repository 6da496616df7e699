"""Shares out something of which a worker has only so many: threads, or connections.

With one queue, a run that asks for ten thousand would hold up everybody behind it. So a slot that comes free
goes to the waiting tenant that holds the fewest, and within that tenant to each waiting run in turn.
Everything here runs on the worker's event loop.
"""

import asyncio
from collections import Counter, OrderedDict

_Queue = OrderedDict[asyncio.Future[None], None]
"""An ordered set, so that a waiter that is cancelled leaves it at no cost."""


class SlotPool:
    def __init__(self, size: int) -> None:
        self._free = size
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, OrderedDict[str, _Queue]] = {}
        """By tenant and then by run. Whoever has just had a turn is last."""

    async def acquire(self, tenant: str, run_id: str) -> None:
        if self._free:
            self._take(tenant)
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, OrderedDict()).setdefault(run_id, OrderedDict())[turn] = None
        try:
            await asyncio.shield(turn)  # so that `turn` is done only if it was given a slot
        except asyncio.CancelledError:
            if turn.done():
                self.release(tenant)
            else:
                self._leave(tenant, run_id, turn)
            raise

    def release(self, tenant: str) -> None:
        self._free += 1
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        if self._waiting:
            self._give_turn(min(self._waiting, key=self._held.__getitem__))

    def _take(self, tenant: str) -> None:
        self._free -= 1
        self._held[tenant] += 1

    def _give_turn(self, tenant: str) -> None:
        runs = self._waiting.pop(tenant)
        self._waiting[tenant] = runs
        run_id = next(iter(runs))
        runs.move_to_end(run_id)
        turn = next(iter(runs[run_id]))
        self._leave(tenant, run_id, turn)
        self._take(tenant)
        turn.set_result(None)

    def _leave(self, tenant: str, run_id: str, turn: asyncio.Future[None]) -> None:
        runs = self._waiting[tenant]
        del runs[run_id][turn]
        if not runs[run_id]:
            del runs[run_id]
        if not runs:
            del self._waiting[tenant]


class Slot:
    """One call's place in a pool. The call and its thread both hold it, as either may outlive the other."""

    def __init__(self, pool: SlotPool, tenant: str, run_id: str) -> None:
        self._pool = pool
        self._tenant = tenant
        self._run_id = run_id
        self._holders = 0

    async def hold(self) -> None:
        """Wait for a turn, unless the slot is held already."""
        if not self._holders:
            await self._pool.acquire(self._tenant, self._run_id)
            if self._holders:  # another holder's turn came first
                self._pool.release(self._tenant)
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._pool.release(self._tenant)
