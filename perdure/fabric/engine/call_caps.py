"""Counting calls against `cap_calls` over a tree of runs, which several workers may execute at once.

A cap has a *scope*: the run whose agent has the policy, or the root for a policy of the runtime. Every run
beneath it counts towards the same counter in the backend's meter. A receipt for the call goes with each
count, so a call that is judged again, after an approval or a crash, is counted once.
"""

import math
from collections.abc import Iterable

from perdure.agents.policies import CapCalls
from perdure.fabric.log.writer import RunLog
from perdure.kernel.core.errors import NotAllowed
from perdure.kernel.runtime.meter import Charge

REMEMBERED = 400 * 86_400
"""The seconds for which a counter is kept. It cannot be for ever, and this covers a yearly wait."""


Caps = Iterable[tuple[str, CapCalls]]
"""Each cap comes with its scope."""


async def count_call(log: RunLog, key: str, tool: str, caps: Caps, *, made: bool = False) -> None:
    """Count the call towards each cap, or towards none. Raises `NotAllowed`, unless it is already `made`."""
    if not (strictest := _strictest(tool, caps)):
        return
    store = log.store
    now = log.store.clock.now()
    receipt = Charge(log.derive_id("receipt\n", key), 1, now + REMEMBERED, limit=1)
    counts = [
        Charge(name, 1, now + REMEMBERED, math.inf if made else cap.limit) for name, cap in strictest.items()
    ]
    excess = await store.meter.add(log.run.tenant, [receipt, *counts], now)
    if excess and excess.index > 0:
        raise NotAllowed(strictest[counts[excess.index - 1].key].refusal(tool))


async def check_room(log: RunLog, tool: str, caps: Caps) -> None:
    """Raise `NotAllowed` if a cap is used up. This is for a hosted tool, which is counted afterwards."""
    if not (strictest := _strictest(tool, caps)):
        return
    store = log.store
    totals = await store.meter.read(log.run.tenant, list(strictest), store.clock.now())
    for cap, total in zip(strictest.values(), totals, strict=True):
        if total >= cap.limit:
            raise NotAllowed(cap.refusal(tool))


def _strictest(tool: str, caps: Caps) -> dict[str, CapCalls]:
    """The lowest cap on each counter that a call of this tool adds to, by the counter's key."""
    strictest: dict[str, CapCalls] = {}
    for scope, cap in caps:
        if counter := cap.counter(tool):
            name = f"calls\n{scope}\n{counter}"
            if name not in strictest or cap.limit < strictest[name].limit:
                strictest[name] = cap
    return strictest
