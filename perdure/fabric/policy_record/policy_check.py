"""Keeps a worker from the runs whose recorded policies it lacks, whenever those were recorded.

- The worker reads the record after each claim, so no run is taken up on an older copy.
- No call starts on a copy that is over `MAX_AGE` old. The worker's upkeep reads more often than that, so
  steps do not wait for a read.
- A worker that records a new policy waits `MAX_AGE` for the runs that are under way elsewhere. So once
  `connect` has returned, no worker starts a call without that policy.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from perdure.fabric.log.events import Inherited
from perdure.fabric.policy_record import missing_policies, required_policies
from perdure.fabric.policy_record.missing_policies import Agents, Gaps, Missing
from perdure.fabric.policy_record.required_policies import Required
from perdure.fabric.storage.store import Store, logger
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.policy import Policy

MAX_AGE = 1.0
"""In seconds: two rounds of a worker's upkeep."""


class PolicyCheck:
    """One worker's copy of the record, and what that worker lacks of it."""

    def __init__(self, store: Store, agents: Agents, shared: Sequence[Policy]) -> None:
        self._store = store
        self._agents = agents
        self._shared = shared
        self.missing = Missing()
        self._on_change: Callable[[], None] = lambda: None
        self._required: Required = {}
        self._stamp: str | None = None
        self._read_at = -math.inf
        self._others: set[str] = set()
        """The ancestors of runs that it has claimed, among the agents that it does not have."""
        self._reported = Missing()
        self._reading = asyncio.Lock()
        self._reporting = asyncio.Lock()

    def watch(self, on_change: Callable[[], None]) -> None:
        """Called by this process's worker, to be told when the record changes."""
        self._on_change = on_change

    async def record(self) -> None:
        """Record this worker's policies, and wait until the other workers are bound by any new one."""
        store = self._store
        applied = {name: missing_policies.applied(each, self._shared) for name, each in self._agents.items()}
        if await required_policies.record(store, applied):
            for worker in await store.scheduler.workers():
                if await store.scheduler.held(worker.id):
                    await asyncio.sleep(MAX_AGE)
                    return

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._read_at > MAX_AGE

    async def read(self, max_age: float = -math.inf) -> None:
        """Read the record, unless the copy is younger than `max_age`. Raises `Unavailable`."""
        oldest = time.monotonic() - max_age
        async with self._reading:
            if self._read_at >= oldest:
                return
            began = time.monotonic()
            slip = await required_policies.fetch(self._store)
            stamp = slip.stamp if slip else None
            if stamp != self._stamp:
                self._required = required_policies.decoded(self._store, slip)
                self._stamp = stamp
                self._compare()
                self._on_change()
            self._read_at = began

    async def renew(self) -> None:
        """Replace a stale copy, however long the database takes."""
        await self._store.forever.retrying(partial(self.read, MAX_AGE))

    def _compare(self) -> None:
        self.missing = Missing.find(self._required, self._agents, self._shared, self._others)

    def gaps(self, agent: str, start: Inherited) -> Gaps:
        """What keeps this worker from a run of the agent. `start` is the run's first event."""
        above = missing_policies.ancestors(start)
        if new := {name for name in above if name not in self._agents} - self._others:
            self._others |= new
            self._compare()
        return self.missing.for_run(agent, above)

    def explain(self, gaps: Gaps) -> str:
        return self.missing.explain(self._required, gaps)

    def ancestors_of_child(self, start: Inherited, *here: str) -> list[str]:
        """The agents whose recorded policies a child's worker must have. `here` are those of its parent."""
        governed = [name for name in here if self._shared or self._agents[name].profile.extensions.policies]
        return list(dict.fromkeys([*missing_policies.ancestors(start), *governed]))

    async def report(self, worker: str) -> None:
        """Tell the log and other processes of a change in what this worker lacks."""
        async with self._reporting:
            missing = self.missing
            if missing == self._reported:
                return
            await missing_policies.report(self._store, worker, missing)
            self._reported = missing
            if missing.by_agent:
                logger.warning(
                    "This worker leaves the runs of %s, and their children, to others. It %s",
                    ", ".join(missing.by_agent),
                    missing.explain(self._required),
                )

    async def check_executable(self, agent: str) -> None:
        """Raise `ConfigError` if no live worker may execute the agent, so that nobody waits in vain."""
        if not self.missing.for_run(agent) or await missing_policies.has_worker(self._store, agent):
            return
        await self._store.retrying(self.read)  # the policy may just have been retired
        if gaps := self.missing.for_run(agent):
            raise ConfigError(f"No live worker may execute {agent}. This process {self.explain(gaps)}")
