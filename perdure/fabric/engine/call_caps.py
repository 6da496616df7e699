"""Counting calls against `cap_calls` over a tree of runs, which several workers may execute at once.

A cap has a *scope*: the run whose agent has the policy, or the root for a policy of the runtime. Every run
beneath it counts towards the same counter in the backend's meter. A receipt for the call goes with each
count, so a call that is judged again, after an approval or a crash, is counted once.
"""

import math
from collections.abc import Iterable

from perdure.agents.policies import CapCalls
from perdure.fabric.log.runlog import RunLog
from perdure.kernel.core.errors import NotAllowed
from perdure.kernel.runtime.meter import Charge

REMEMBERED = 400 * 86_400
"""The seconds for which a counter is kept. It cannot be for ever, and this covers a yearly wait."""


async def count_call(log: RunLog, key: str, tool: str, caps: Iterable[tuple[str, CapCalls]]) -> None:
    """Count the call towards each cap, which comes with its scope, or towards none. Raises `NotAllowed`."""
    strictest: dict[str, CapCalls] = {}
    for scope, cap in caps:
        if counter := cap.counter(tool):
            name = f"calls\n{scope}\n{counter}"
            if name not in strictest or cap.limit < strictest[name].limit:
                strictest[name] = cap
    if not strictest:
        return
    store, now = log.store, log.store.clock.now()
    receipt = Charge(log.name("receipt\n", key), 1, now + REMEMBERED, limit=1)
    counts = [Charge(name, 1, now + REMEMBERED, cap.limit) for name, cap in strictest.items()]
    excess = await store.ask(
        lambda: store.backend.meter.add(log.run.tenant, [receipt, *counts], now), math.inf
    )
    if excess and excess.index > 0:
        raise NotAllowed(strictest[counts[excess.index - 1].key].refusal(tool))
