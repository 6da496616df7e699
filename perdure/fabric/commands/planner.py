"""The schedules that agents make for their own threads."""

import asyncio
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self
from weakref import WeakValueDictionary

from perdure.fabric.commands import schedules
from perdure.fabric.commands.cron import Cron
from perdure.fabric.commands.origin import Origin
from perdure.fabric.commands.schedules import Overlap
from perdure.fabric.log.events import RunStarted
from perdure.fabric.log.first_event import start_of
from perdure.fabric.services import Services
from perdure.fabric.storage.register import RecordSet
from perdure.fabric.storage.store import Data
from perdure.kernel.agent.planning import Plan
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.errors import InvalidInput, NotAllowed
from perdure.kernel.core.identity import AgentId, RunMeta, Trust
from perdure.kernel.runtime.register import Slip

LOOK_AHEAD = 30
"""The times of a cron line that are checked at once. Any later one that comes too soon is skipped."""


SLACK = 0.9
"""The share of the shortest interval that is accepted. The caller read the clock a moment ago, so a wait of
just the interval has become a little less.
"""


class ThreadPlanner:
    """Stores the plans of an agent's thread as schedules, under a prefix that is the thread's own.

    A plan's runs have the caller, the budget and the policies of the run that made it, so putting work off
    gains an agent nothing.
    """

    def __init__(self, services: Services) -> None:
        self._agents = services.agents
        self._store = services.store
        # One run has a thread at a time, so only its own calls can race for the thread's last place.
        self._locks: WeakValueDictionary[AgentId, asyncio.Lock] = WeakValueDictionary()

    @classmethod
    async def open(cls, services: Services) -> Self:
        await services.store.database_time()  # `now` cannot wait for a fresh reading
        return cls(services)

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._store.clock.now(), UTC)

    def _records(self, meta: RunMeta) -> RecordSet:
        return RecordSet(self._store, meta.tenant, schedules.SHELF)

    async def add(self, meta: RunMeta, key: str, plan: Plan, *, limit: int, interval: float) -> Plan:
        """Add the plan, or replace that of the same name. `key` is the call's, so a repeat does nothing."""
        store = self._store
        records = self._records(meta)
        prefix = schedules.prefix(meta.address)
        # A model writes the name, so it is content. Keys and run ids are never encrypted, and leave it out.
        unnamed = prefix + hashlib.sha256(key.encode()).hexdigest()[:20]
        once_id = f"{unnamed}@{key}"
        for id in (once_id, f"{prefix}{plan.name}@{key}"):  # the second is from a call that format 1 began
            if await store.runs.get(meta.tenant, id):
                return replace(plan, next_at=None)
        new = {
            "name": plan.name,
            "run": await self._run_to_start(meta, plan.input),
            "key": key,
            "cron": plan.cron,
            "tz": plan.tz,
            "overlap": Overlap.SKIP if plan.cron else Overlap.QUEUE,
            "catch_up": False,
            "interval": interval,
            "once_id": once_id,
        }
        async with self._locks.setdefault(meta.address, asyncio.Lock()):
            while True:
                slips = await self._by_name(meta)
                slip = slips.get(plan.name)
                old = self._changeable(meta, slip) if slip else {"pending": [], "last": None}
                if old.get("key") == key:
                    return _plan(plan.name, old)
                now = await store.database_time()
                data = {**old, **new, "next": _first_time(plan, now, interval)}
                if not slip and len(slips) >= limit:
                    raise InvalidInput(f"This thread may have only {limit} schedules. Remove one first.")
                due = now if data["pending"] else data["next"]
                if await records.put(slip.key if slip else unnamed, data, slip, due):
                    return _plan(plan.name, data)

    async def _run_to_start(self, meta: RunMeta, input: str) -> Data:
        """The run that the schedule is to start at each due time."""
        store = self._store
        run = await store.run(meta.tenant, meta.run_id)
        start = await start_of(store, run)
        if len(run.lineage) > 1 or start.get("limits"):
            raise NotAllowed(
                "A child run cannot schedule, because that work would outlive its parent and its budget. "
                "Leave it to the agent at the top."
            )
        self._agents[run.agent].admit(input)
        data: RunStarted = {
            "input": input,
            "caller": meta.caller,
            "metadata": meta.metadata,
            "budget": start["budget"],
        }
        # A detached run is under the rules of those that started it, and so is the work that it puts off.
        for name in ("governors", "ancestors", "requesters"):
            if name in start:
                data[name] = start[name]
        return {
            "agent": run.agent,
            "thread": run.thread,
            "data": {**data, **Origin.of(start).fields()},
            "busy": Busy.QUEUE,
            "priority": run.priority,
        }

    def _changeable(self, meta: RunMeta, slip: Slip) -> Data:
        """The schedule's data. Raises `NotAllowed` if its maker has more trust than this caller."""
        data: Data = self._store.codec.decode(slip.data)
        if not meta.caller.trust.reaches(Trust(data["run"]["data"]["caller"]["trust"])):
            raise NotAllowed(f"A caller with more trust than {meta.caller.id} made that schedule. Ask them.")
        return data

    async def _by_name(self, meta: RunMeta) -> dict[str, Slip]:
        """The thread's schedules. Format 1 stored no name, and has it as the end of the key."""
        prefix = schedules.prefix(meta.address)
        return {
            self._store.codec.decode(slip.data).get("name", slip.key.removeprefix(prefix)): slip
            async for slip in self._records(meta).all(prefix)
        }

    async def plans(self, meta: RunMeta) -> Sequence[Plan]:
        slips = await self._by_name(meta)
        return [_plan(name, self._store.codec.decode(slips[name].data)) for name in sorted(slips)]

    async def remove(self, meta: RunMeta, name: str) -> bool:
        records = self._records(meta)
        if slip := (await self._by_name(meta)).get(name):
            self._changeable(meta, slip)
            await records.remove(slip.key)
        return slip is not None


def _plan(name: str, data: Data) -> Plan:
    next_at = None if data["next"] is None else datetime.fromtimestamp(data["next"], UTC)
    return Plan(name, data["run"]["data"]["input"], next_at, data["cron"], data["tz"])


def _first_time(plan: Plan, now: float, interval: float) -> float:
    if plan.cron is None:
        if plan.next_at is None or plan.next_at.timestamp() < now + interval * SLACK:
            raise InvalidInput(
                f"That is too soon. It is now {datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%SZ}. "
                f"Give a time at least {interval:g} seconds later."
            )
        return plan.next_at.timestamp()
    cron = Cron(plan.cron, plan.tz)
    first = schedules.first_time(plan.cron, plan.tz, now)
    last = first
    for _ in range(LOOK_AHEAD):
        if (following := cron.next(last)) is None:
            break
        if following - last < interval:
            raise InvalidInput(
                f"{plan.cron!r} is too often. Leave at least {interval:g} seconds between runs."
            )
        last = following
    return first
