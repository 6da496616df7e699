"""Whether a pause holds one run, and how that run is parked.

A run that is claimed under a pause is parked before any of its code runs. One that is under way is stopped by
the gate, and parked once its calls in flight are over. Either way it is `queued` and cannot be claimed, so a
backlog costs nothing until `commands/pausing.py` wakes it. Any other message wakes it too. If that is a
cancel, the body gets it, and the gate holds only the effects of its clean-up.
"""

import time
from collections.abc import Callable

from perdure.fabric.log.writer import RunLog
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.pauses import PauseWatch, Target
from perdure.fabric.storage.subjects import UNPAUSED
from perdure.kernel.runtime.commit import Transition

LOOK_AGAIN = 86_400
"""The seconds after which a paused run is looked at anyway. This time is also what keeps it from claims."""


class RunPause:
    """`speaker` gives the agent to which the conversation has been handed, if any."""

    def __init__(self, watch: PauseWatch, log: RunLog, speaker: Callable[[], str | None]) -> None:
        self._watch = watch
        self._log = log
        self._speaker = speaker
        self._tenant = log.run.tenant
        self._above: list[str] | None = None if len(log.run.lineage) > 1 else []
        """The agents of the run's ancestors. They are read only once its tenant has a pause."""
        self.stopped: set[str] = set()
        """The keys of the effects that the gate has stopped for a pause."""

    @property
    def is_ruled_out(self) -> bool:
        """The quick answer, which is all that most runs ever need."""
        watch = self._watch
        return time.monotonic() <= watch.stale_at and not (watch.tenants and watch.may_cover(self._tenant))

    @property
    def is_known(self) -> bool:
        """Whether `target` can be relied on now."""
        watch = self._watch
        lacks_ancestors = self._above is None and watch.may_cover(self._tenant)
        return time.monotonic() <= watch.stale_at and not lacks_ancestors

    async def find_out(self) -> None:
        if time.monotonic() > self._watch.stale_at:
            await self._watch.renew()
        if self._above is None and self._watch.may_cover(self._tenant):
            log = self._log
            above = [await log.store.runs.get(self._tenant, id) for id in log.run.lineage[:-1]]
            self._above = [run.agent for run in above if run]

    @property
    def target(self) -> Target | None:
        """The pause that holds the run."""
        speaker = self._speaker()
        agents = [self._log.run.agent, *(self._above or ()), *([speaker] if speaker else [])]
        return self._watch.record.covering(self._tenant, agents)

    async def parking(self) -> Transition | None:
        """The transition that parks the run, if it is paused. Commit it only if no more mail has come.

        The record is read anew. An unpause that comes after that read finds the run leased or parked, and
        sends it a message, which refuses the commit or wakes the run.
        """
        log = self._log
        await self._watch.renew()
        await self.find_out()
        if not (target := self.target):
            return None
        while log.take(UNPAUSED) is not None:
            pass  # they are of earlier pauses
        return transition(Move.REQUEUE, log.run.status, target.reason, at=log.store.clock.now() + LOOK_AGAIN)
