"""The rule of `Meter.add`, for the backends that apply it in Python."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perdure.kernel.runtime.meter import Backlog, Charge, Excess

SWEEP = 100
"""The most expired counters that one call deletes."""


class Counter(NamedTuple):
    total: float
    expires: float


def charged(
    charges: Sequence[Charge], live: Callable[[str], Counter | None], length: Callable[[Backlog, int], int]
) -> dict[str, Counter] | Excess:
    """The counters as the charges leave them."""
    after = {}
    for index, charge in enumerate(charges):
        total, expires = live(charge.key) or (0, charge.expires)
        queued = length(charge.backlog, math.ceil(charge.limit)) if charge.backlog else 0
        if total + queued + charge.amount > charge.limit:
            return Excess(index, expires)
        after[charge.key] = Counter(total + charge.amount, expires)
    return after
