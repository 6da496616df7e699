"""Pausing an agent or a tenant, and waking its runs afterwards.

A paused run is parked until a message comes (see `engine/run_pause.py`), so an unpause must send one to each.
It also sends one to every run that a worker has. That worker may have read the record just before the
unpause, and the message keeps it from parking the run. The write that lifts the pause also notes this work,
so a worker finishes it if the client dies.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from perdure.fabric.commands.finding import every_run
from perdure.fabric.services import Services
from perdure.fabric.storage import pauses
from perdure.fabric.storage.pauses import Entry, Record, Target
from perdure.fabric.storage.register import GRACE
from perdure.fabric.storage.store import Store, new_id
from perdure.fabric.storage.subjects import UNPAUSED
from perdure.kernel.core.errors import InvalidInput, NotAllowed
from perdure.kernel.runtime.commit import Commit
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.runtime.register import Slip

MAX_PAUSES = 10_000
"""Over all tenants. Every worker reads the whole record twice a second."""

MAX_PAUSES_OF_A_TENANT = 100

PAGE = 200
"""The runs that are read, or woken, at a time."""

_MAY_BE_HELD = frozenset({Status.QUEUED, Status.RUNNING})


async def check_is_known(services: Services, target: Target) -> None:
    """A mistyped name would pause nothing, and leave somebody believing that it had."""
    store = services.store
    if target.agent in services.agents or target in (await Record.read(store)).paused:
        return
    if any(target.agent in worker.agents for worker in await store.scheduler.workers()):
        return
    async for tenant in _tenants(store, target):
        if await store.runs.find(tenant, agent=target.agent, limit=1):
            return
    where = f"the tenant {target.tenant}" if target.tenant else "any tenant"
    raise InvalidInput(
        f"No live worker has an agent {target.agent}, and it has no run in {where}. Check the name."
    )


async def pause(services: Services, target: Target, is_operator: bool, own_worker: str | None) -> None:
    store = services.store
    while True:
        record = await Record.read(store)
        before = record.paused.get(target)
        if before and (before.is_operators or not is_operator):
            break
        if not before:
            _check_room(record, target)
        record.paused[target] = Entry(before.since if before else store.clock.now(), is_operator)
        if await record.write(store):
            break
    # Also if the pause was there, as whoever made it may still be waiting.
    await store.retrying(services.pauses.read)
    if [worker.id for worker in await store.scheduler.workers()] != [own_worker]:
        await asyncio.sleep(pauses.MAX_AGE)


def _check_room(record: Record, target: Target) -> None:
    if sum(each.tenant == target.tenant for each in record.paused) >= MAX_PAUSES_OF_A_TENANT and target.agent:
        raise InvalidInput(
            f"{MAX_PAUSES_OF_A_TENANT} agents are paused, which is the most. Pause the whole tenant."
        )
    if len(record.paused) >= MAX_PAUSES:
        raise InvalidInput(f"There are {MAX_PAUSES:,} pauses, which is the most. Lift some first.")


async def unpause(services: Services, target: Target, is_operator: bool) -> bool:
    """Gives whether there was such a pause."""
    store = services.store
    id = new_id()
    was_paused = False
    while entry := (record := await Record.read(store)).paused.pop(target, None):
        if entry.is_operators and not is_operator:
            raise NotAllowed("Whoever runs the service has made this pause, and only they may lift it.")
        was_paused = True
        record.waking[id] = target
        if await record.write(store):
            break
    if id in record.waking:
        await store.retrying(services.pauses.read)
        await _wake_runs(store, id, target)
    return was_paused


async def take_over(store: Store, slip: Slip) -> None:
    """Finish the unpauses whose clients have died. Writing the record puts other workers off."""
    record = Record.of(store, slip)
    if await record.write(store):
        for id, target in record.waking.items():
            await _wake_runs(store, id, target)


async def _wake_runs(store: Store, id: str, target: Target) -> None:
    """This can be repeated: a run gets the message of one unpause once."""
    renew_at = time.monotonic() + GRACE / 2
    async for tenant in _tenants(store, target):
        runs = await _held(store, tenant, target)
        for start in range(0, len(runs), PAGE):
            await asyncio.gather(*(_wake(store, tenant, *each, id) for each in runs[start : start + PAGE]))
            if time.monotonic() > renew_at:
                await (await Record.read(store)).write(store)
                renew_at = time.monotonic() + GRACE / 2
    while (record := await Record.read(store)).waking.pop(id, None):
        if await record.write(store):
            return


async def _tenants(store: Store, target: Target) -> AsyncIterator[str]:
    if target.tenant:
        yield target.tenant
    else:
        async for tenant in store.tenants():
            yield tenant


async def _held(store: Store, tenant: str, target: Target) -> list[tuple[float, str]]:
    """When each run began that the pause holds or may be about to, and its id, oldest first."""
    runs = every_run(store, tenant, PAGE, statuses=_MAY_BE_HELD)
    return sorted([(run.created_at, run.id) async for run in runs if _needs_waking(run, target)])


def _needs_waking(run: RunRecord, target: Target) -> bool:
    return run.status is Status.RUNNING or run.reason.startswith(target.awaited)


async def _wake(store: Store, tenant: str, created_at: float, run_id: str, id: str) -> None:
    message = store.message(run_id, UNPAUSED, {}, f"{UNPAUSED}/{id}")
    # A run queues from the time of the commit that wakes it. So the backlog goes ahead of newer runs.
    await store.commit(
        Commit(id=new_id(), tenant=tenant, run_id=run_id, at=created_at, unfinished=True, deliver=(message,))
    )
