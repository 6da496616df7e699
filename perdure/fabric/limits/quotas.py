"""The limits of one process, and what it remembers of long queues."""

import asyncio
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from perdure.fabric.limits.providers import Providers
from perdure.fabric.limits.spending import Spending
from perdure.fabric.storage.store import Store
from perdure.kernel.runtime.meter import Backlog

RECOUNT = 5
"""The seconds for which the count of a long queue is trusted, and the advice when any queue is full."""


class Limits(Protocol):
    """The setting `limits`. Each method gives the limits that are on, by name."""

    def traffic(self, tenant: str, transport: str | None) -> dict[str, float]: ...

    def caps(self, tenant: str) -> dict[str, float]: ...

    def by_model(self) -> dict[str, dict[str, float]]: ...


@dataclass
class Estimate:
    """The length of a tenant's queue, and when that was last counted."""

    length: int = 0
    at: float = -math.inf
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)


class Quotas:
    """The limits of all tenants, with a `Spending` and an `Estimate` for those that are active."""

    def __init__(self, store: Store, limits: Limits, named_models: Collection[str]) -> None:
        self.store = store
        self.limits = limits
        self.providers = Providers(store, limits.by_model(), named_models)
        self._estimates: dict[str, Estimate] = {}
        self.spending = lru_cache(maxsize=1024)(self._spending)  # bounded, as tenants may be countless

    def _spending(self, tenant: str) -> Spending:
        return Spending(self.store, tenant, self.limits.caps(tenant))

    async def estimate(self, tenant: str) -> Estimate:
        """The tenant's unfinished runs: a recent count, and this process's starts since."""
        store = self.store
        now = self.store.clock.now()
        if tenant not in self._estimates:
            # Stale estimates are dropped as new ones come, so that idle tenants take no memory.
            recent = self._estimates.items()
            self._estimates = {
                name: each for name, each in recent if each.counting.locked() or now < each.at + RECOUNT
            }
        estimate = self._estimates.setdefault(tenant, Estimate())
        async with estimate.counting:
            if not estimate.at <= store.clock.now() < estimate.at + RECOUNT:
                estimate.length = await store.meter.length(tenant, Backlog(), 2**31)  # count them all
                estimate.at = store.clock.now()
        return estimate
