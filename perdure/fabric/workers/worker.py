"""Claims runs and executes them, each as a `LeasedRun` in a task of its own.

A worker holds nothing that matters: whatever it knows is in the log, or is safe to lose. It may be killed
at any moment, and another worker then takes its runs over.

One loop claims, and twice a second does the upkeep: it takes over dead workers' runs, and compares its own
leases with the database's. Hints only make that loop, and the runs, look sooner. With every hint lost, each
run still finishes.
"""

import asyncio
import gc
import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from perdure.fabric.engine import exits
from perdure.fabric.engine.driver import Driver
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.services import Services
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.hints import WakeFlag
from perdure.fabric.storage.store import logger, new_id
from perdure.fabric.workers import gauges
from perdure.fabric.workers.courier import Courier, Listener
from perdure.fabric.workers.heartbeat import Heartbeat
from perdure.fabric.workers.leased_run import LeasedRun, RunKey, WorkerContext
from perdure.fabric.workers.maintenance import Maintenance
from perdure.fabric.workers.parked import ParkedBodies
from perdure.fabric.workers.restore_watch import RestoreWatch
from perdure.fabric.workers.retention import Retention
from perdure.fabric.workers.routing import RunRouter
from perdure.kernel.core.commands import in_tenant
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.messaging.hints import Hint, HintKind
from perdure.kernel.runtime.backend import Claim, Lease
from perdure.kernel.runtime.commit import Fence
from perdure.kernel.runtime.records import RunRecord, WorkerRecord

CLAIM = 100
"""The most runs that one claim takes. That keeps its transaction short, and shares a burst among workers."""

UPKEEP = 0.5
"""The seconds between looks for dead workers, lost leases and unannounced mail."""

STAND_BACK = 1.0
"""The seconds for which a worker claims no run of an agent after it has passed one on. Others poll twice."""

PUNCTUAL = 60
"""A timer that is due within this many seconds is claimed on time. Beside a longer one, a poll is nothing."""


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    concurrency: int
    lease: float
    keep_parked: float
    drain: float
    stuck_after: float
    retention: float | None = None
    own_only: bool = False
    """Claim only from the threads named to `claim_thread`."""
    listeners: Mapping[str, Listener] = field(default_factory=dict)
    """Who is told of notices, by audience."""


class Worker:
    def __init__(self, services: Services, options: WorkerOptions) -> None:
        host = "".join(filter(str.isalnum, socket.gethostname()))[:40]
        self.id = f"{host}-{os.getpid()}-{new_id()[:8]}"
        self._services = services
        self._store = services.store
        self._scheduler = services.store.backend.scheduler
        self._policy_check = services.policy_check
        self._options = options
        record = WorkerRecord(self.id, tuple(services.agents), options.lease)
        self._heartbeat = Heartbeat(self._scheduler, record, options.stuck_after, services.once_threads)
        self._rejoined_at = self._heartbeat.rejoined_at
        self._router = RunRouter(services, self.id)
        self._context = WorkerContext(
            services, self._router, self._heartbeat.unbroken_since, self._stand_back
        )
        self._maintenance = Maintenance(services)
        self._courier = Courier(services, options.listeners, options.own_only)
        self._restore_watch = RestoreWatch(self._store)
        self._retention = None
        if options.retention and not options.own_only:
            self._retention = Retention(services, options.retention)
        self._installed = ExitStack()

        # Its runs.
        self._leased: dict[RunKey, LeasedRun] = {}
        self._tasks: dict[LeasedRun, asyncio.Task[None]] = {}
        """Also of lost leases whose `once` tools are still running."""
        self._parked = ParkedBodies(options.keep_parked)

        # Claiming.
        self._claim_loop: asyncio.Task[None] | None = None
        self._periodic: list[asyncio.Task[None]] = []
        self._wake = WakeFlag()
        self._claiming = asyncio.Lock()
        self._mailed: dict[RunKey, bool] = {}
        """The runs that got mail during this claim, whose reply may not show it. True for a cancel."""
        self._standing_back: dict[str, float] = {}
        """By agent, the monotonic time until which its runs are left to others."""
        self._last_tenant = ""
        self._families: set[str] | None = set() if options.own_only else None
        self._is_full = False
        self._is_draining = False

    async def start(self) -> None:
        _collect_less_often()
        self._installed.enter_context(exits.contained())
        self._store.committer.on_committed = self._restore_watch.on_committed
        self._store.committer.on_notices = self._courier.on_notices
        self._policy_check.watch(self._obey_recorded_policies)
        await self._policy_check.record()
        await self._store.retrying(self._policy_check.read)
        await self._heartbeat.start()
        await self._policy_check.report(self.id)
        await self._store.scheduler.started(self._services.agents.keys(), self._store.clock.now())
        self._store.hints.attach_worker(self._on_hint, self._leased)
        self._claim_loop = asyncio.create_task(self._claim_until_stopped())
        self._periodic.append(asyncio.create_task(self._courier.every(UPKEEP)))
        if not self._options.own_only:
            self._periodic.append(asyncio.create_task(self._maintenance.every(UPKEEP)))
            self._periodic.append(asyncio.create_task(gauges.keep_reporting(self._services)))
        if self._retention:
            self._periodic.append(asyncio.create_task(self._retention.every(UPKEEP)))

    async def stop(self, *, patient: bool = True) -> None:
        """Stop claiming, let effects in flight finish, and hand the runs back.

        If not `patient`, only `once` tools are waited for.
        """
        deadline = time.monotonic() + self._options.drain
        try:
            self._is_draining = True
            for task in self._periodic:
                if task.cancel():
                    self._services.adopt(task)
            self._wake.set()
            for leased in self._leased.values():
                leased.drain(wait=patient)
            # A claim in flight may add runs.
            while (tasks := self._unfinished_tasks()) and time.monotonic() < deadline:
                await asyncio.wait(tasks, timeout=deadline - time.monotonic())
            await self._courier.finish(deadline - time.monotonic())
            # Threads past their timeout may yet settle their doubts.
            await self._services.close(deadline - time.monotonic() if patient else 0)
        finally:
            await self._let_go()

    def _unfinished_tasks(self) -> list[asyncio.Task[None]]:
        return [task for task in (*self._tasks.values(), self._claim_loop) if task and not task.done()]

    async def _let_go(self) -> None:
        """A cancel cuts one wait short, and skips no later step."""
        try:
            if unfinished := self._unfinished_tasks():
                logger.warning("The worker stopped with work in flight. The next one will take it over.")
                for task in unfinished:
                    task.cancel()
                await asyncio.wait(unfinished)
        finally:
            self._courier.stop()
            self._parked.drop_all()
            try:
                await self._services.close(0)
            finally:
                self._installed.close()
                await self._heartbeat.stop()

    async def is_idle(self) -> bool:
        """Take up whatever is due, and give whether neither this worker nor another has any run."""
        jobs_done = 0 if self._options.own_only else await self._maintenance.do_due()
        if self._retention:
            await self._retention.prune_if_due()
        async with self._claiming:
            await self._policy_check.read()
            await self._router.take_back()
            await self._claim()
            if self._tasks:
                return False
        held = [await self._scheduler.held(worker.id) for worker in await self._scheduler.workers()]
        is_telling = await self._courier.begin_due()
        return not (jobs_done or is_telling or any(held) or self._tasks)

    @property
    def is_for_script(self) -> bool:
        return self._options.own_only

    def claim_thread(self, tenant: str, thread: str) -> None:
        """Have a script's worker execute this thread's runs, and their children."""
        if self._families is not None:
            family = Claim.family(tenant, thread)
            self._families.add(family)
            self._router.want(family)
            self._wake.set()

    def _on_hint(self, hint: Hint) -> None:
        if hint.kind is HintKind.WORK:
            self._wake.set()
            return
        key = (hint.tenant, hint.run_id)
        is_cancel = hint.kind is HintKind.CANCEL
        if self._claiming.locked():
            self._mailed[key] = is_cancel or self._mailed.get(key, False)
        if leased := self._leased.get(key):
            leased.mailbox.on_hint(cancel=is_cancel)

    # Claiming.

    async def _claim_until_stopped(self) -> None:
        upkeep_at = 0.0
        is_failing = False
        while not self._is_draining:
            try:
                # Upkeep would take the runs of a claim in flight for lost, and hand them back.
                async with self._claiming:
                    if time.monotonic() >= upkeep_at:
                        await self._upkeep()
                        upkeep_at = time.monotonic() + UPKEEP
                    await self._claim()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    is_bug = not isinstance(error, Unavailable)
                    logger.warning("The worker cannot claim runs: %s", error, exc_info=is_bug)
                is_failing = True
            await self._wake.wait(min(self._store.hints.poll, UPKEEP))

    async def _claim(self) -> None:
        now = await self._store.clock.read()
        self._mailed.clear()
        limit = min(self._options.concurrency - len(self._tasks), CLAIM)
        self._is_full = limit <= 0
        if self._is_full or self._is_draining or self._restore_watch.has_found_loss:
            return
        claim = Claim(
            worker=self.id,
            agents=self._claimable(),
            limit=limit,
            now=now,
            after_tenant=self._last_tenant,
            families=None if self._families is None else frozenset(self._families),
        )
        leases = await self._scheduler.claim(claim)
        if leases:
            # After the claim, so that whatever was recorded before it is seen.
            await self._policy_check.read()
            if await self._stop_if_commits_are_lost():
                return  # the upkeep hands them back
        for lease in leases:
            run = lease.run
            if self._families is None or Claim.family(run.tenant, run.thread) in self._families:
                self._take(lease)
            else:
                await self._router.decline(run)
            self._last_tenant = run.tenant
        if len(leases) == limit:
            self._wake.set()

    def _claimable(self) -> dict[str, int | None]:
        """The agents whose runs this worker may take now, each with its cap."""
        barred = self._policy_check.missing.by_agent
        now = time.monotonic()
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
        for leased in self._leased.values():
            if leased.lacks_policy():
                leased.drain(wait=True)

    async def _stop_if_commits_are_lost(self) -> bool:
        await self._restore_watch.look()
        if self._restore_watch.has_found_loss:
            self._parked.drop_all()
            for leased in self._leased.values():
                leased.drain(wait=False)
        return self._restore_watch.has_found_loss

    async def _upkeep(self) -> None:
        if await self._stop_if_commits_are_lost() and not self._tasks:
            await self._restore_watch.go_on_if_runs_are_held()
        await self._policy_check.read()
        await self._services.pauses.read()
        await self._policy_check.report(self.id)
        if self._heartbeat.steady:
            await self._scheduler.reap(self.id, self._store.clock.now())
        await self._router.take_back()
        if (rejoined_at := self._heartbeat.rejoined_at) != self._rejoined_at:
            # While it was taken for dead, others may have blocked runs that its code fits.
            await self._scheduler.started(self._services.agents.keys(), self._store.clock.now())
            self._rejoined_at = rejoined_at
        unconfirmed = dict(self._leased)
        for run in await self._scheduler.held(self.id):
            leased = unconfirmed.pop((run.tenant, run.id), None)
            if leased and leased.lease.run.epoch == run.epoch:
                leased.mailbox.on_counter(run.mail)
            else:
                await self._hand_back(run)
        for leased in unconfirmed.values():
            leased.check_lease()

    async def _hand_back(self, run: RunRecord) -> None:
        """A run that is leased to this worker without its knowing, as after a claim whose reply was lost."""
        fence = Fence(run.epoch, run.seq)
        await self._store.send(run.tenant, run.id, fence=fence, next=transition(Move.REQUEUE, run.status))

    # Executing.

    def _take(self, lease: Lease) -> None:
        key = (lease.run.tenant, lease.run.id)
        # The claim can come back before the verdict on the commit with which this worker parked the run.
        previous = self._leased.get(key)
        kept = None if previous else self._parked.take(key)
        if previous:
            mailbox = previous.mailbox
        elif kept:
            mailbox = kept.log.mailbox
        else:
            mailbox = Mailbox(self._store.forever, lease.run)
        mailbox.on_counter(lease.run.mail)
        if key in self._mailed:
            mailbox.on_hint(cancel=self._mailed[key])
        leased = LeasedRun(self._context, lease, mailbox)
        if self._is_draining:
            leased.drain(wait=False)
        self._leased[key] = leased
        self._tasks[leased] = asyncio.create_task(self._work(leased, kept, previous))

    async def _work(self, leased: LeasedRun, kept: Driver | None, previous: LeasedRun | None) -> None:
        key = leased.key
        try:
            if previous:
                if previous in self._tasks:
                    previous.check_lease()
                    await asyncio.wait([self._tasks[previous]])
                kept = self._parked.take(key)
            if parked := await leased.work(kept):
                self._claim_on_time(parked.wake_at)
                self._parked.keep(key, parked)
        except Exception as error:
            tenant, run_id = key
            logger.error(
                "Run %s will be handed back: %s", in_tenant(run_id, tenant), self._services.error_text(error)
            )
        finally:
            del self._tasks[leased]
            if self._leased.get(key) is leased:
                del self._leased[key]
            if self._is_full or self._services.agents[leased.lease.run.agent].profile.concurrency:
                self._wake.set()

    def _claim_on_time(self, due: float | None) -> None:
        if due is not None and due < self._store.clock.now() + PUNCTUAL:
            self._store.clock.call_at(due, self._wake.set)


def _collect_less_often() -> None:
    """Each batch of runs makes more objects than the old default allows, which costs a tenth of the time.

    This is the threshold that Python itself has from 3.13 on. One that the application has set is left alone.
    """
    if gc.get_threshold() == (700, 10, 10):
        gc.set_threshold(2000)
