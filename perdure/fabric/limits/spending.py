"""A tenant's spending caps. Periods are those of the calendar in UTC."""

import math
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from perdure.fabric.storage.store import Store, new_id
from perdure.kernel.core.errors import Stopped
from perdure.kernel.core.usage import Usage
from perdure.kernel.runtime.meter import Charge

RECEIPT_SECONDS = 3600
"""How long a charge is known, so that a resend adds nothing. This outlasts all but a long outage."""


class Spent(NamedTuple):
    """A cap that is used up, and the time at which its period ends."""

    name: str
    cap: float
    until: float

    def __str__(self) -> str:
        return f"{self.name} = {self.cap:.12g}"


def _period_end(name: str, now: float) -> float:
    if name.endswith("month"):
        first = datetime.fromtimestamp(now, UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        return (first + timedelta(days=31)).replace(day=1).timestamp()
    length = 3600 if name.endswith("hour") else 86_400
    return (now // length + 1) * length


def _key(name: str, now: float) -> str:
    return f"{name}\n{_period_end(name, now):.0f}"


class Spending:
    """One tenant's caps on tokens and cost. Each period of a cap has its own counter in the backend's
    meter.
    """

    def __init__(self, store: Store, tenant: str, caps: dict[str, float]) -> None:
        self._store = store
        self._tenant = tenant
        self.caps = caps
        self.priced = any(name.startswith("cost") for name in caps)

    async def spent(self) -> Spent | None:
        """Of the caps that are used up, the one that stays so for longest."""
        if not self.caps:
            return None
        store = self._store
        now = self._store.clock.now()
        keys = [_key(name, now) for name in self.caps]
        totals = await store.meter.read(self._tenant, keys, now)
        spent = [
            Spent(name, cap, _period_end(name, now))
            for (name, cap), total in zip(self.caps.items(), totals, strict=True)
            if total >= cap or math.isclose(total, cap)  # ten times 0.1 is just under 1
        ]
        return max(spent, key=lambda each: each.until, default=None)

    async def charge(self, usage: Usage) -> None:
        store = self._store
        now = self._store.clock.now()
        # The receipt fits only once, so a resend after a lost reply adds nothing.
        charges = [Charge(new_id("receipt\n"), 1, now + RECEIPT_SECONDS, limit=1)]
        for name in self.caps:
            amount = (usage.cost or 0) if name.startswith("cost") else usage.tokens
            charges.append(Charge(_key(name, now), amount, _period_end(name, now)))
        await store.forever.meter.add(self._tenant, charges, now)

    def unpriced(self, model: str) -> Stopped:
        return Stopped(
            f"{model} has no known price, so the cost cap of tenant {self._tenant} cannot be kept. "
            "Give the model price=Price(...), or cap tokens instead.",
            "unpriced",
        )
