"""The runs whose results their clients have not had, where the protocol gives a call no id.

Such a client can only call again with the same arguments. So from before a call's run starts until its result
has been sent, a record ties those arguments to that run. An equal call picks the run up while the record is
there, and is new work once it has gone.

The record goes only after the result has, or a crash in between would lead to a second run. But the client
may call again the moment that it has the result. So the record is first marked as `sending`, and an equal
call that finds it so waits to see how that ends.
"""

import asyncio
import time
from typing import NamedTuple

from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.runtime.register import Slip

SHELF = "undelivered"
CHECK_EVERY = 86_400
"""The seconds between a worker's looks at a record. It is removed once its run is no longer kept."""
SENDING_SECONDS = 10.0
"""How long an equal call waits for a result that is being sent. After that, its sender may have died."""
POLL_SECONDS = 0.02
MAX_GIVEN_UP = 100
"""The most requests of one caller that are remembered as given up. Only those in flight matter."""


class Claim(NamedTuple):
    """The run that a call is to have."""

    run_id: str
    is_new: bool
    may_be_delivered: bool
    """The run's result was being sent, and nobody knows whether it arrived."""
    slip: Slip


class Undelivered:
    """One tenant's records. Each `key` is a digest, which names the caller and the call."""

    def __init__(self, store: Store, tenant: str) -> None:
        self._store = store
        self._tenant = tenant
        self._records = RecordSet(store, tenant, SHELF)

    async def claim(self, key: str, new_id: str) -> Claim:
        """Tie the call to a run with `new_id`, unless an equal call has a run."""
        deadline = time.monotonic() + SENDING_SECONDS
        while True:
            slip = await self._records.get(key)
            record = self._store.codec.decode(slip.data) if slip else {}
            is_sending = record.get("sending", False)
            if is_sending and time.monotonic() < deadline:
                await asyncio.sleep(POLL_SECONDS)
                continue
            is_new = not slip or await self._store.is_erased(self._tenant, record["run"])
            run_id = new_id if is_new else record["run"]
            # It is written even if it is unchanged, so that the first call's `withdraw` leaves it.
            if written := await self._records.put(key, {"run": run_id}, slip, await self._due()):
                return Claim(run_id, is_new, is_sending and not is_new, written)

    async def withdraw(self, claim: Claim) -> None:
        """The call's run was refused, and so has no result to wait for."""
        if claim.is_new:
            await _remove(self._store, claim.slip)

    async def begin_sending(self, key: str, run_id: str) -> bool:
        """Mark the run's result as on its way. Gives False if the run has no record."""
        while slip := await self._record_of(key, run_id):
            if await self._records.put(key, {"run": run_id, "sending": True}, slip, await self._due()):
                return True
        return False

    async def end_sending(self, key: str, run_id: str, *, is_delivered: bool) -> None:
        while slip := await self._record_of(key, run_id):
            if is_delivered:
                await _remove(self._store, slip)
            elif await self._records.put(key, {"run": run_id}, slip, await self._due()):
                return

    async def give_up(self, key: str, request: str) -> None:
        """Note that a client will ignore the reply to a request, which another replica may be serving."""
        while True:
            slip = await self._records.get(key)
            requests = [*self._given_up(slip), request][-MAX_GIVEN_UP:]
            if await self._records.put(key, {"given_up": requests}, slip, await self._due()):
                return

    async def is_given_up(self, key: str, request: str) -> bool:
        return request in self._given_up(await self._records.get(key))

    def _given_up(self, slip: Slip | None) -> list[str]:
        return list(self._store.codec.decode(slip.data)["given_up"]) if slip else []

    async def _record_of(self, key: str, run_id: str) -> Slip | None:
        slip = await self._records.get(key)
        return slip if slip and self._store.codec.decode(slip.data)["run"] == run_id else None

    async def _due(self) -> float:
        return await self._store.database_time() + CHECK_EVERY


async def check(store: Store, slip: Slip) -> None:
    """Keep a record that has come due for as long as its run is kept."""
    record = store.codec.decode(slip.data)
    if "run" in record and await store.runs.get(slip.tenant, record["run"]):
        due = await store.database_time() + CHECK_EVERY
        await RecordSet(store, slip.tenant, SHELF).put(slip.key, record, slip, due)
    else:
        await _remove(store, slip)


async def _remove(store: Store, slip: Slip) -> None:
    await store.register.remove(slip.tenant, slip.shelf, slip.key, slip.stamp)
