"""Claims runs and executes them. It holds nothing that matters."""

import asyncio
import gc
import os
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass

from perdure.fabric.dispatch import ending
from perdure.fabric.dispatch.services import Services
from perdure.fabric.engine import exits
from perdure.fabric.engine.execution import Execution
from perdure.fabric.log.hub import Bell
from perdure.fabric.log.store import logger, new_id
from perdure.fabric.workers.chores import Chores
from perdure.fabric.workers.heartbeat import Heartbeat
from perdure.fabric.workers.retention import Retention
from perdure.fabric.workers.tenure import Tenure
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.messaging.hints import Hint, HintKind
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.commit import Fence
from perdure.kernel.runtime.records import RunRecord, Status, WorkerRecord

CLAIM = 100
"""The most runs that one claim takes."""

KEPT = 1000
"""The most parked bodies that a worker keeps."""

UPKEEP = 0.5
"""The seconds between looks for dead workers, lost leases and unannounced mail."""

STAND_BACK = 1.0
"""The seconds for which a worker claims no run of an agent after it has passed one on. Others poll twice."""

PUNCTUAL = 60

Key = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    concurrency: int
    lease: float
    keep_parked: float
    drain: float
    stuck_after: float
    retention: float | None = None
    own_only: bool = False
    """Claim only from the threads named to `attend`."""


class Worker:
    def __init__(self, services: Services, options: WorkerOptions) -> None:
        self._services, self._store, self._options = services, services.store, options
        self._scheduler = self._store.backend.scheduler
        host = "".join(filter(str.isalnum, socket.gethostname()))[:40]
        self.id = f"{host}-{os.getpid()}-{new_id()[:8]}"
        record = WorkerRecord(self.id, tuple(services.agents), options.lease)
        self._heartbeat = Heartbeat(self._scheduler, record, options.stuck_after, services.once_threads)
        services.leases_held_since = self._heartbeat.unbroken_since
        self._tenures: dict[Key, Tenure] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._kept: dict[Key, tuple[Execution, asyncio.TimerHandle]] = {}
        self._quarantine: set[Tenure] = set()
        self._bell = Bell()
        self._loop: asyncio.Task[None] | None = None
        self._chores = Chores(services)
        self._retention: Retention | None = None
        if options.retention and not options.own_only:
            self._retention = Retention(services, options.retention)
        self._periodic: list[asyncio.Task[None]] = []
        self._claiming = asyncio.Lock()
        self._mailed: set[Key] = set()
        """The runs that got mail during this claim, whose reply may be too old to show it."""
        self._policy_check = services.policy_check
        self._policy_check.on_change = self._obey_recorded_policies
        self._standing_back: dict[str, float] = {}
        """By agent, the monotonic time until which its runs are left to others."""
        self._tenant = ""
        self._families: set[str] | None = set() if options.own_only else None
        self._full = self._leaving = False
        self._installed = ExitStack()

    async def start(self) -> None:
        _collect_less_often()
        self._installed.enter_context(exits.contained())
        await self._policy_check.record()
        await self._store.ask(self._policy_check.read)
        await self._heartbeat.start()
        await self._policy_check.report(self.id)
        await self._store.ask(
            lambda: self._scheduler.started(self._services.agents.keys(), self._store.clock.now())
        )
        self._store.hub.worker, self._store.hub.executing = self._hear, self._tenures
        self._loop = asyncio.create_task(self._claim_until_stopped())
        if not self._options.own_only:
            self._periodic.append(asyncio.create_task(self._chores.every(UPKEEP)))
        if self._retention:
            self._periodic.append(asyncio.create_task(self._retention.every(UPKEEP)))

    async def stop(self, *, patient: bool = True) -> None:
        """Stop claiming, let effects in flight finish, and hand the runs back.

        If not `patient`, only `once` tools are waited for.
        """
        deadline = time.monotonic() + self._options.drain
        try:
            self._leaving = True
            for task in self._periodic:
                if task.cancel():
                    self._services.adopt(task)
            self._bell.ring()
            for tenure in self._tenures.values():
                tenure.leave(patient)
            # A claim in flight may add runs.
            while (tasks := {*self._tasks, self._loop} - {None}) and time.monotonic() < deadline:
                await asyncio.wait([task for task in tasks if task], timeout=deadline - time.monotonic())
                self._loop = None if self._loop and self._loop.done() else self._loop
            # Threads past their timeout may yet settle their doubts.
            await self._services.close(deadline - time.monotonic() if patient else 0)
        finally:
            await self._let_go()

    async def _let_go(self) -> None:
        """A cancel cuts one wait short, and skips no later step."""
        try:
            if unfinished := [task for task in (*self._tasks, self._loop) if task and task.cancel()]:
                logger.warning("The worker stopped with work in flight. The next one will take it over.")
                await asyncio.wait(unfinished)
        finally:
            for key in list(self._kept):
                self._drop_kept(key)
            try:
                await self._services.close(0)
            finally:
                self._installed.close()
                await self._heartbeat.stop()

    async def is_idle(self) -> bool:
        """Take up whatever is due, and give whether neither this worker nor another has any run."""
        chores = 0 if self._options.own_only else await self._chores.do_due()
        if self._retention:
            await self._retention.prune_if_due()
        async with self._claiming:
            await self._policy_check.read()
            await self._claim()
            if self._tasks:
                return False
        workers = await self._scheduler.workers()
        return not (
            chores or any([await self._scheduler.held(worker.id) for worker in workers]) or self._tasks
        )

    @property
    def is_for_script(self) -> bool:
        return self._options.own_only

    def attend(self, tenant: str, thread: str) -> None:
        if self._families is not None:
            self._families.add(Claim.family(tenant, thread))
            self._bell.ring()

    def _hear(self, hint: Hint) -> None:
        if hint.kind is HintKind.WORK:
            self._bell.ring()
            return
        key = hint.tenant, hint.run_id
        if self._claiming.locked():
            self._mailed.add(key)
        if tenure := self._tenures.get(key):
            tenure.hear_mail(cancel=hint.kind is HintKind.CANCEL)

    async def _claim_until_stopped(self) -> None:
        upkeep_at, failing = 0.0, False
        while not self._leaving:
            try:
                # Upkeep would take the runs of a claim in flight for lost, and hand them back.
                async with self._claiming:
                    if time.monotonic() >= upkeep_at:
                        await self._upkeep()
                        upkeep_at = time.monotonic() + UPKEEP
                    await self._claim()
                failing = False
            except Exception as error:
                if not failing:
                    logger.warning(
                        "The worker cannot claim runs: %s", error, exc_info=not isinstance(error, Unavailable)
                    )
                failing = True
            await self._bell.wait(min(self._store.hub.poll, UPKEEP))

    async def _claim(self) -> None:
        self._mailed.clear()
        limit = min(self._options.concurrency - len(self._tasks), CLAIM)
        self._full = limit <= 0
        if self._full or self._leaving:
            return
        agents = self._claimable()
        now, families = self._store.clock.now(), None if self._families is None else frozenset(self._families)
        leases = await self._scheduler.claim(
            Claim(
                worker=self.id,
                agents=agents,
                limit=limit,
                now=now,
                after_tenant=self._tenant,
                families=families,
            )
        )
        if leases:
            # After the claim, so that whatever was recorded before it is seen.
            await self._policy_check.read()
        for lease in leases:
            self._take(lease)
            self._tenant = lease.run.tenant
        if len(leases) == limit:
            self._bell.ring()

    def _claimable(self) -> dict[str, int | None]:
        """The agents whose runs this worker may take now, each with its cap."""
        barred, now = self._policy_check.missing.by_agent, time.monotonic()
        return {
            name: agent.profile.concurrency
            for name, agent in self._services.agents.items()
            if name not in barred and self._standing_back.get(name, now) <= now
        }

    def _stand_back(self, agent: str) -> None:
        # No claim takes a run of an agent that is barred, and none should be put off once it is not.
        if agent not in self._policy_check.missing.by_agent:
            self._standing_back[agent] = time.monotonic() + STAND_BACK

    def _obey_recorded_policies(self) -> None:
        self._standing_back.clear()
        for tenure in self._tenures.values():
            if tenure.lacks_policy(tenure.log):
                tenure.leave(True)

    async def _upkeep(self) -> None:
        await self._policy_check.read()
        await self._policy_check.report(self.id)
        if self._heartbeat.steady:
            await self._scheduler.reap(self.id, self._store.clock.now())
        known = dict(self._tenures)
        for run in await self._scheduler.held(self.id):
            tenure = known.pop((run.tenant, run.id), None)
            if tenure and tenure.lease.run.epoch == run.epoch:
                tenure.hear_mail(run.mail)
            else:
                await self._hand_back(run)
        for tenure in known.values():
            tenure.log.nudge()

    async def _hand_back(self, run: RunRecord) -> None:
        """A run that is leased to this worker without its knowing, as after a claim whose reply was lost."""
        fence, queued = Fence(run.epoch, run.seq), ending.transition(Status.QUEUED, "")
        await self._store.send(run.tenant, run.id, fence=fence, next=queued)

    def _take(self, lease: Lease) -> None:
        key = lease.run.tenant, lease.run.id
        previous = self._tenures.get(key)
        tenure = self._tenures[key] = Tenure(self._services, lease, self._quarantine, self._stand_back)
        if key in self._mailed:
            tenure.hear_mail()
        if self._leaving:
            tenure.leave(False)
        tenure.task = asyncio.create_task(self._work(key, tenure, previous))
        self._tasks.add(tenure.task)

    async def _work(self, key: Key, tenure: Tenure, previous: Tenure | None) -> None:
        try:
            if previous:
                previous.log.nudge()
                await asyncio.wait([previous.task])
            if parked := await tenure.work(self._take_kept(key)):
                self._keep(key, parked)
        except Exception as error:
            logger.error("Run %s will be handed back: %s", key[1], self._services.error_text(error))
        finally:
            self._tasks.discard(tenure.task)
            if self._tenures.get(key) is tenure:
                del self._tenures[key]
            if self._full or self._services.agents[tenure.lease.run.agent].profile.concurrency:
                self._bell.ring()

    def _keep(self, key: Key, parked: Execution) -> None:
        """Keep a parked body for a while. Replaying a run at each of its waits would be quadratic."""
        timer = asyncio.get_running_loop().call_later(self._options.keep_parked, self._drop_kept, key)
        if parked.wake_at is not None:
            self._ring_at(parked.wake_at)
        self._kept[key] = parked, timer
        if not self._options.keep_parked or len(self._kept) > KEPT:
            self._drop_kept(next(iter(self._kept)))

    def _ring_at(self, when: float) -> None:
        """Claim on time for a timer that is due soon. For a later one, the delay of a poll is nothing."""
        if when < self._store.clock.now() + PUNCTUAL:
            self._store.clock.call_at(when, self._bell.ring)

    def _take_kept(self, key: Key) -> Execution | None:
        parked, timer = self._kept.pop(key, (None, None))
        if timer:
            timer.cancel()
        return parked

    def _drop_kept(self, key: Key) -> None:
        if parked := self._take_kept(key):
            parked.drop()


def _collect_less_often() -> None:
    """Each batch of runs makes more objects than the old default allows, which costs a tenth of the time.

    This is the threshold that Python itself has from 3.13 on. One that the application has set is left alone.
    """
    if gc.get_threshold() == (700, 10, 10):
        gc.set_threshold(2000)
