"""Later work that a run arranges for its own thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from perdure.kernel.core.identity import RunMeta


@dataclass(frozen=True, slots=True)
class Plan:
    """Without `cron`, it runs once. `next_at` is None while its last run is being started."""

    name: str
    input: str
    next_at: datetime | None = None
    cron: str | None = None
    tz: str = "UTC"


class Planner(Protocol):
    """It reaches only the plans of the thread of `meta`.

    Replacing or removing a plan takes the trust of the caller who made it, or raises `NotAllowed`.
    """

    def now(self) -> datetime: ...

    async def add(self, meta: RunMeta, key: str, plan: Plan, *, limit: int, interval: float) -> Plan:
        """Add it, or replace the one of that name. The same `key` again changes nothing.

        Its runs get this run's caller, metadata and budget. Raises `InvalidInput` if the thread would have
        over `limit` plans, or for runs under `interval` seconds apart, or a single one sooner than that.
        """

    async def plans(self, meta: RunMeta) -> Sequence[Plan]:
        """By name."""

    async def remove(self, meta: RunMeta, name: str) -> bool:
        """Gives whether there was such a plan."""
