"""The counters behind rate limits, bounded queues and spending caps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Backlog:
    """A tenant's unfinished runs, or with `agent` and `thread` those of one thread.

    With `run_id`, it is that run's unconsumed messages whose subject has one of the `prefixes`.
    """

    agent: str | None = None
    thread: str | None = None
    run_id: str | None = None
    prefixes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Charge:
    """Adds `amount` to a counter. `expires` is the end of a counter that this charge begins."""

    key: str
    amount: float
    expires: float
    limit: float = math.inf
    backlog: Backlog | None = None
    """A queue whose length counts towards `limit`, which must then be finite."""


@dataclass(frozen=True, slots=True)
class Excess:
    """The charge at `index` would pass its limit. Its counter ends at `expires`."""

    index: int
    expires: float


class Meter(Protocol):
    """Counters that expire. One that has expired, or has fallen to zero or below, is absent."""

    async def add(self, tenant: str, charges: Sequence[Charge], now: float) -> Excess | None:
        """Apply all the charges, whose keys differ, or give the first that does not fit and apply none.

        A tenant's calls take effect one at a time. Each that applies deletes some expired counters.
        """

    async def read(self, tenant: str, keys: Sequence[str], now: float) -> Sequence[float]:
        """Each counter's total, or 0."""

    async def length(self, tenant: str, backlog: Backlog, limit: int) -> int:
        """The length of the backlog, counted no further than `limit`."""
