"""One lease of one run, from the claim until the run is parked, ended or lost.

    load the log -> check that the run may go on here -> replay it -> drive it -> let go

The mailbox is made by the worker as the claim comes back, before the log is loaded. So a hint that arrives
at any moment of the lease, such as that of a cancel, has somewhere to go.

A body that parks is kept for a few seconds. If this worker claims the run again and the log has not moved,
the body goes on from where it is. Replaying a run at each of its waits would make fan-out quadratic.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from perdure.fabric.engine.driver import Driver
from perdure.fabric.engine.replay import Diverged
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log.events import RUN_ISOLATED, RUN_RECOVERED
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.pipeline import LeaseLost
from perdure.fabric.log.writer import RunLog, read_journal
from perdure.fabric.services import Services
from perdure.fabric.telemetry.spans import traced_log
from perdure.fabric.workers import checks
from perdure.fabric.workers.routing import RunRouter
from perdure.kernel.runtime.backend import Lease
from perdure.kernel.runtime.records import Status

RunKey = tuple[str, str]
"""A run's tenant and id."""


@dataclass(frozen=True)
class WorkerContext:
    """What a worker's leases share."""

    services: Services
    router: RunRouter
    lease_unbroken_since: Callable[[float], bool]
    stand_back: Callable[[str], None]
    """Has the worker leave an agent's runs to others for a moment."""
    suspects: set[RunKey] = field(default_factory=set)
    """Holds the one run on the worker that is suspected of crashing workers, until it gets further."""


class LeasedRun:
    def __init__(self, worker: WorkerContext, lease: Lease, mailbox: Mailbox) -> None:
        self.lease = lease
        self.mailbox = mailbox
        self.key = (lease.run.tenant, lease.run.id)
        self._worker = worker
        self._services = worker.services
        self._log: RunLog | None = None
        self._driver: Driver | None = None
        self._draining = False
        self._may_be_lost = False

    def drain(self, *, wait: bool) -> None:
        self._draining = True
        if self._driver:
            self._driver.drain(wait=wait)

    def check_lease(self) -> None:
        """The lease may have been lost. Only a commit can tell."""
        self._may_be_lost = True
        if self._log:
            self._log.flush()

    def lacks_policy(self, log: RunLog | None = None) -> bool:
        log = log or self._log
        return bool(self._services.policy_check.gaps(self.lease.run.agent, log.progress.start if log else {}))

    async def work(self, kept: Driver | None) -> Driver | None:
        """`kept` is the run as this worker last parked it. Gives the run back if it has parked again."""
        parked = False
        error: Exception | None = None
        try:
            if driver := self._reuse(kept) or await self._replay():
                if self._draining:
                    driver.drain(wait=False)
                if self._may_be_lost:
                    driver.log.flush()
                status = await driver.drive()
                # A body that has been drained starts nothing more, so it is not worth keeping.
                parked = status in (Status.WAITING, Status.BLOCKED) and not self._draining
        except LeaseLost:
            pass
        except Exception as raised:
            error = raised
        finally:
            self._worker.suspects.discard(self.key)
            if not parked:
                self._let_go()
        if error := error or (self._log.error if self._log else None):
            await checks.block_broken(self._services, self.lease.run, error)
        return self._driver if parked else None

    def _reuse(self, kept: Driver | None) -> Driver | None:
        if kept is None:
            return None
        has_moved = kept.log.seq != self.lease.run.seq or self.lease.recovered
        if has_moved or self.lacks_policy(kept.log) or kept.may_be_paused:
            kept.drop()
            return None
        kept.log.renew(self.lease.run)
        self._log = kept.log
        self._driver = kept
        return kept

    async def _replay(self) -> Driver | None:
        """Gives None if the run is not to go on here."""
        services = self._services
        store = services.store.forever
        suspects = self._worker.suspects
        journal = await read_journal(store, self.lease.run, self.lease.only)
        log, tracer = traced_log(store, self.lease.run, journal, self.mailbox)
        self._log = log
        if self.lease.recovered:
            log.record(RUN_RECOVERED({}))
            await log.commit()  # at once, so that a run which kills every worker is found out
        if not await checks.check_before_running(services, log, suspects):
            return None
        if self.lacks_policy():
            self._worker.stand_back(log.run.agent)
            await checks.pass_on(services, log, self.lease.run.worker or "")
            return None
        on_result = None
        if log.progress.is_suspect:
            suspects.add(self.key)
            on_result = partial(suspects.discard, self.key)
            if not log.progress.is_isolated:
                log.record(RUN_ISOLATED({}))
                await log.commit()  # before its code runs, so that a death from here on counts
        self._driver = Driver(RunScope(services, log, tracer, self._worker.lease_unbroken_since), on_result)
        try:
            await self._driver.catch_up(journal.events)
        except Diverged as error:
            await self._worker.router.pass_on_or_block(log, services.error_text(error), error.way_out)
            return None
        if (missing := self._driver.missing_code()) and await self._worker.router.pass_on_for(log, missing):
            return None
        self._driver.recover_in_doubt_calls()
        return self._driver

    def _let_go(self) -> None:
        if self._driver:
            self._driver.drop()
        elif self._log:
            self._log.close()
        else:
            self.mailbox.close()
