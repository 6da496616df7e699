"""The rule by which a `Meter` counts. PostgreSQL has the same as the SQL function `perdure.charge`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perdure.kernel.runtime.meter import Backlog, Charge, Excess

MAX_SWEPT_COUNTERS = 100
"""The most expired counters that one charge deletes: more than it adds, but too few to delay it."""


class Counter(NamedTuple):
    total: float
    expires: float


def charged(
    charges: Sequence[Charge], live: Callable[[str], Counter | None], length: Callable[[Backlog, int], int]
) -> dict[str, Counter] | Excess:
    """The rule of `Meter.add`: the counters after all charges, or the first charge that is over its limit.

    `live` gives a key's counter unless it has expired. `length` counts a queue, up to a bound.
    """
    after = {}
    for index, charge in enumerate(charges):
        total, expires = live(charge.key) or (0, charge.expires)
        queued = length(charge.backlog, math.ceil(charge.limit)) if charge.backlog else 0
        if total + queued + charge.amount > charge.limit:
            return Excess(index, expires)
        after[charge.key] = Counter(total + charge.amount, expires)
    return after
