"""One lease, from the claim until the run is parked, ended or lost."""

import asyncio
from contextlib import suppress

from perdure.fabric.execution import Execution
from perdure.fabric.replay import Diverged
from perdure.fabric.runlog import LeaseLost, RunLog
from perdure.fabric.services import Services
from perdure.fabric.takeup import SUSPECT_AFTER, dispose
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.backend import Lease
from perdure.kernel.runtime.records import Status


class Tenure:
    task: asyncio.Task[None]

    def __init__(self, services: Services, lease: Lease, quarantine: asyncio.Lock) -> None:
        self._services, self.lease, self._quarantine = services, lease, quarantine
        self._quarantined = self._leaving = False
        self.log = RunLog(services.store, lease.run)
        self.execution: Execution | None = None

    def hear_mail(self, counter: int | None = None) -> None:
        self.log.mailbox.hear(counter)
        if self.log.mailbox.behind:
            self.log.on_news()

    def leave(self, patient: bool) -> None:
        self._leaving = True
        if self.execution:
            self.execution.leave(patient)

    async def work(self, kept: Execution | None) -> Execution | None:
        """`kept` is the run as this worker last parked it. Gives the run back if it has parked again."""
        status = None
        try:
            with suppress(LeaseLost):
                if kept and kept.log.seq == self.lease.run.seq and not self.lease.recovered:
                    self.execution, self.log = kept, kept.log
                    self.log.renew(self.lease.run)
                else:
                    if kept:
                        kept.drop()
                    self.execution = await self._replayed()
                if self.execution:
                    if self._leaving:
                        self.execution.leave(False)
                    status = await self.execution.drive()
        finally:
            self._release()
            if status not in (Status.WAITING, Status.BLOCKED):
                self.log.close()
                if self.execution:
                    self.execution.drop()
        return self.execution if status in (Status.WAITING, Status.BLOCKED) else None

    async def _replayed(self) -> Execution | None:
        log = self.log
        await log.load()
        if self.lease.recovered:
            if log.ledger.crashes + 1 >= SUSPECT_AFTER:
                self._quarantined = await self._quarantine.acquire()
            log.record(Kind.RUN_RECOVERED)
            await log.commit()
        if await dispose(log):
            return None
        execution = self.execution = Execution(self._services, log)
        execution.on_progress = self._release
        try:
            await execution.catch_up()
        except Diverged as error:
            await dispose(log, divergence=self._services.error_text(error))
            execution.drop()
            return None
        return execution

    def _release(self) -> None:
        if self._quarantined:
            self._quarantined = False
            self._quarantine.release()
