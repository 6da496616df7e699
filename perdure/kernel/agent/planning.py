"""Later work that a run arranges for its own thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from perdure.kernel.core.identity import RunMeta


@dataclass(frozen=True, slots=True)
class Plan:
    """A schedule. Without `cron`, it runs once. `next_at` is None while its last run is being started."""

    name: str
    input: str
    next_at: datetime | None = None
    cron: str | None = None
    tz: str = "UTC"


class Planner(Protocol):
    """Keeps schedules. Each method reaches only the plans of the thread that `meta` names.

    Replacing or removing a plan takes the trust of the caller who made it, or raises `NotAllowed`.
    """

    def now(self) -> datetime: ...

    async def add(self, meta: RunMeta, key: str, plan: Plan, *, limit: int, interval: float) -> Plan:
        """Add the plan, or replace the one of that name. The same `key` again changes nothing.

        Its runs get this run's caller, metadata and budget. Raises `InvalidInput` if the thread would have
        over `limit` plans, or for runs under `interval` seconds apart, or a single one sooner than that.
        """

    async def plans(self, meta: RunMeta) -> Sequence[Plan]:
        """The thread's plans, in the order of their names."""

    async def remove(self, meta: RunMeta, name: str) -> bool:
        """Remove the plan of that name. Returns whether there was one."""
