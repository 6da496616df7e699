"""The record of what is paused, and a worker's copy of it.

The whole record is one slip, so that a worker reads it in one query, and a run that nothing pauses pays one
look at the clock. No effect starts on a copy that is over `MAX_AGE` old, and `pause` waits that long.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from perdure.fabric.storage.register import EVERY_TENANT, GRACE, RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.core.commands import command
from perdure.kernel.runtime.register import Slip

SHELF = "pauses"
_KEY = "all"

MAX_AGE = 1.0
"""In seconds: two rounds of a worker's upkeep, so that steps do not wait for a read."""

EVERY_AGENT = ""


class Target(NamedTuple):
    """What one pause covers. Either name may be `EVERY_TENANT` or `EVERY_AGENT`."""

    tenant: str
    agent: str

    @property
    def awaited(self) -> str:
        """How the reason of a run that this pause holds begins. An unpause finds its runs by that."""
        what = f"the agent {self.agent}" if self.agent else "every agent"
        return f"an unpause, as {what} is paused{'' if self.tenant else ' in all tenants'};"

    @property
    def reason(self) -> str:
        flags = {"all": not self.agent, "all_tenants": not self.tenant}
        way_out = command("unpause", self.agent or None, tenant=self.tenant or None, to_fill="", **flags)
        return f"{self.awaited} to go on: {way_out}"


@dataclass(frozen=True, slots=True)
class Pause:
    """A pause that is in force. `agent` is None if it covers every agent, and `tenant` if every tenant."""

    tenant: str | None
    agent: str | None
    since: datetime


class Entry(NamedTuple):
    since: float
    is_operators: bool
    """Whether it was made by whoever runs the service, so that the tenant's own owner cannot lift it."""


@dataclass
class Record:
    paused: dict[Target, Entry] = field(default_factory=dict)
    waking: dict[str, Target] = field(default_factory=dict)
    """By the id of its unpause, each lifted pause whose runs have not all been woken yet."""
    slip: Slip | None = None

    @classmethod
    def of(cls, store: Store, slip: Slip | None) -> "Record":
        if slip is None:
            return cls()
        data = store.codec.decode(slip.data)
        paused = {Target(*each[:2]): Entry(*each[2:4]) for each in data["paused"]}
        return cls(paused, {id: Target(*each) for id, each in data["waking"].items()}, slip)

    @classmethod
    async def read(cls, store: Store) -> "Record":
        return cls.of(store, await RecordSet(store, EVERY_TENANT, SHELF).get(_KEY))

    async def write(self, store: Store) -> bool:
        """Returns False if somebody else has written since this was read."""
        data = {
            "paused": [[*target, *entry] for target, entry in self.paused.items()],
            "waking": {id: [*target] for id, target in self.waking.items()},
        }
        due = await store.database_time() + GRACE if self.waking else None
        return await RecordSet(store, EVERY_TENANT, SHELF).put(_KEY, data, self.slip, due) is not None

    def covering(self, tenant: str, agents: list[str]) -> Target | None:
        """A pause that holds a run in which these agents have a part."""
        for each in (EVERY_TENANT, tenant):
            for agent in (EVERY_AGENT, *agents):
                if (each, agent) in self.paused:
                    return Target(each, agent)
        return None

    def listed(self, tenant: str | None) -> list[Pause]:
        """Those that hold in one tenant or, with None, all."""
        return [
            Pause(target.tenant or None, target.agent or None, datetime.fromtimestamp(entry.since, UTC))
            for target, entry in sorted(self.paused.items())
            if tenant is None or target.tenant in (EVERY_TENANT, tenant)
        ]


async def pauses_in_force(store: Store) -> list[Target]:
    """Those of all tenants."""
    return sorted((await Record.read(store)).paused)


class PauseWatch:
    """One worker's copy of the record."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.record = Record()
        self.tenants: set[str] = set()
        """Those that a pause names, which may include `EVERY_TENANT`."""
        self.stale_at = -math.inf
        """By the monotonic clock."""
        self._reading = asyncio.Lock()
        self._reads_begun = 0
        self._last_read = 0

    async def read(self) -> None:
        """Get a copy that was read after this call began. Callers share a read. Raises `Unavailable`."""
        begun_before = self._reads_begun
        async with self._reading:
            if self._last_read > begun_before:
                return
            self._reads_begun += 1
            began = time.monotonic()
            slip = await self._store.backend.register.get(EVERY_TENANT, SHELF, _KEY)
            if slip != self.record.slip:
                self.record = Record.of(self._store, slip)
                self.tenants = {each.tenant for each in self.record.paused}
            self.stale_at = began + MAX_AGE
            self._last_read = self._reads_begun

    async def renew(self) -> None:
        """`read`, however long the database takes."""
        await self._store.forever.retrying(self.read)

    def may_cover(self, tenant: str) -> bool:
        return tenant in self.tenants or EVERY_TENANT in self.tenants
