"""One lease, from the claim until the run is parked, ended or lost."""

import asyncio
from collections.abc import Callable

from perdure.fabric.dispatch.services import Services
from perdure.fabric.engine.execution import Execution
from perdure.fabric.engine.replay import Diverged
from perdure.fabric.log.runlog import LeaseLost, RunLog
from perdure.fabric.workers import takeup
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.backend import Lease
from perdure.kernel.runtime.records import Status


class Tenure:
    task: asyncio.Task[None]

    def __init__(
        self, services: Services, lease: Lease, quarantine: set["Tenure"], stand_back: Callable[[str], None]
    ) -> None:
        """`quarantine` holds the one run on this worker that is suspected of crashing workers.

        `stand_back` has the worker leave an agent's runs to others for a moment.
        """
        self._stand_back = stand_back
        self._services, self.lease, self._quarantine = services, lease, quarantine
        self._leaving = False
        self.log = RunLog(services.store, lease.run)
        self.execution: Execution | None = None

    def hear_mail(self, counter: int | None = None, *, cancel: bool = False) -> None:
        self.log.mailbox.hear(counter, cancel=cancel)
        if self.log.mailbox.behind:
            self.log.on_news()

    def leave(self, patient: bool) -> None:
        self._leaving = True
        if self.execution:
            self.execution.leave(patient)

    def lacks_policy(self, log: RunLog) -> bool:
        return bool(self._services.policy_check.gaps(log.run.agent, log.ledger.start))

    async def work(self, kept: Execution | None) -> Execution | None:
        """`kept` is the run as this worker last parked it. Gives the run back if it has parked again."""
        parked = False
        try:
            if self._reuse(kept) or await self._replay():
                assert self.execution
                if self._leaving:
                    self.execution.leave(False)
                status = await self.execution.drive()
                # A body that was told to leave starts nothing more, so it is not worth keeping.
                parked = status in (Status.WAITING, Status.BLOCKED) and not self._leaving
        except LeaseLost:
            pass
        except Exception as error:
            self.log.fail(error)
        finally:
            self._quarantine.discard(self)
            if not parked:
                self.log.close()
                if self.execution:
                    self.execution.drop()
        if self.log.error:
            await takeup.block_broken(self._services, self.lease.run, self.log.error)
        return self.execution if parked else None

    def _reuse(self, kept: Execution | None) -> bool:
        is_current = kept and kept.log.seq == self.lease.run.seq and not self.lease.recovered
        if kept and is_current and not self.lacks_policy(kept.log):
            if self.log.mailbox.hinted:
                kept.log.mailbox.hear()
            self.execution, self.log = kept, kept.log
            self.log.renew(self.lease.run)
        elif kept:
            kept.drop()
        return self.execution is not None

    async def _replay(self) -> bool:
        """Gives whether the run is to go on here."""
        services, log = self._services, self.log
        await log.load(self.lease.only)
        if self.lease.recovered:
            log.record(Kind.RUN_RECOVERED)
            await log.commit()
        if await takeup.dispose(services, log, crowded=lambda: bool(self._quarantine)):
            return False
        if self.lacks_policy(log):
            self._stand_back(log.run.agent)
            await takeup.pass_on(services, log, self.lease.run.worker or "")
            return False
        if log.ledger.crashes >= takeup.SUSPECT_AFTER:
            self._quarantine.add(self)
        self.execution = Execution(services, log)
        self.execution.on_progress = lambda: self._quarantine.discard(self)
        try:
            await self.execution.catch_up()
        except Diverged as error:
            await takeup.dispose(services, log, divergence=services.error_text(error))
            return False
        self.execution.look_into_doubts()
        return True
