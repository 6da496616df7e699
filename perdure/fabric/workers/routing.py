"""Gets a run to a worker whose code fits it, while old and new code are both deployed.

Nothing shows that two processes have the same code: a helper, an installed package, a setting or a notebook's
cell can make the difference. So each worker counts as a build of its own, and finds out by replaying, which
performs nothing. If its code does not fit, it queues the run again with its own id added to `passed_by`, and
claims skip the workers that are named there.

- A run is blocked only by the last live worker that has not tried it. It keeps its `passed_by`, so a worker
  that starts later is tried, and those that have diverged are not.
- Every other transition empties `passed_by`. So `resume()` has all workers try again.
- No run is left queued for workers that have all passed it on, as it would be once the last other one has
  gone. Whoever has passed a run on keeps looking for that, and takes the run back.
- A worker that can replay a run but lacks some of its code, such as a patch, passes it on as a *fallback*. It
  goes on with the run if no other worker does better.
"""

from collections.abc import Set
from functools import partial
from typing import cast

from perdure.fabric.engine.workflow_context import PATCH
from perdure.fabric.log.writer import RunLog
from perdure.fabric.policy_record import missing_policies, required_policies
from perdure.fabric.policy_record.missing_policies import Missing
from perdure.fabric.services import Services
from perdure.fabric.states import Move, transition
from perdure.fabric.storage.store import logger
from perdure.fabric.workers import checks
from perdure.kernel.core.commands import command, in_tenant
from perdure.kernel.runtime.backend import Claim, Routing
from perdure.kernel.runtime.commit import Fence
from perdure.kernel.runtime.records import FORMAT, RunRecord, Status

FALLBACK = "fallback:"
"""In `passed_by`, this and a worker's id says that the worker can go on with the run if it must."""


class RunRouter:
    """One worker's part in that."""

    def __init__(self, services: Services, worker: str) -> None:
        self._services = services
        self._store = services.store
        self._worker = worker
        self._routing = cast(Routing, services.store.backend.scheduler)
        self._can_route = getattr(self._routing, "readmit", None) is not None
        self._watched: set[str] = set()
        """The agents of which this worker has passed a run on."""
        self._without_patches: dict[tuple[str, frozenset[str]], set[str]] = {}
        """By agent and patches, the workers known to lack those. Once a patch is removed, all do."""
        self._declined: dict[str, set[tuple[str, str]]] = {}
        """For a script's worker: the tenant and id of each run that it has declined, by its family."""
        self._wanted: set[tuple[str, str]] = set()
        """Those among them that the script has asked for since."""

    async def pass_on_or_block(self, log: RunLog, divergence: str, way_out: str) -> None:
        """Give up a run on which this worker's code has diverged."""
        # What diverged is left out, as it shows a call's arguments.
        logger.info(
            "Run %s has diverged on this worker, so any other is tried.",
            in_tenant(log.run.id, log.run.tenant),
        )
        while await checks.check_before_running(self._services, log):
            others = await self._others(log)
            passed_by = _among(others, log.run)
            fallbacks = {each for each in others if FALLBACK + each in passed_by}
            if others - passed_by - fallbacks:
                is_given_up = await self._requeue(log, passed_by)
            elif fallbacks:
                is_given_up = await self._requeue(log, passed_by - fallbacks)
            else:
                is_given_up = await self._block(log, divergence, way_out, passed_by)
            if is_given_up:
                return

    async def pass_on_for(self, log: RunLog, missing: Set[str]) -> bool:
        """Give up a run if another worker may have the code that is missing here. Returns whether it did."""
        lacking: set[str] = set()
        if all(each.startswith(PATCH) for each in missing):
            lacking = self._without_patches.setdefault((log.run.agent, frozenset(missing)), lacking)
        while await checks.check_before_running(self._services, log):
            others = await self._others(log)
            passed_by = _among(others, log.run)
            lacking &= others
            lacking |= {each for each in others if FALLBACK + each in passed_by}
            if not others - passed_by - lacking:
                return False
            if await self._requeue(log, {*passed_by, FALLBACK + self._worker}):
                break
        return True

    async def _others(self, log: RunLog) -> set[str]:
        """The other live workers that may execute this run."""
        if not self._can_route:
            return set()
        run = log.run
        above = missing_policies.ancestors(log.progress.start)
        reports = await missing_policies.reports(log.store)
        return {
            worker.id
            for worker in await log.store.scheduler.workers()
            if worker.id != self._worker
            and run.agent in worker.agents
            and worker.format >= run.format
            and not reports.get(worker.id, Missing()).for_run(run.agent, above)
        }

    async def _requeue(self, log: RunLog, passed_by: Set[str]) -> bool:
        self._watched.add(log.run.agent)
        to = transition(Move.REQUEUE, log.run.status, passed_by={*passed_by, self._worker})
        return (await log.commit_unless_mail(next=to)).ok

    async def _block(self, log: RunLog, divergence: str, way_out: str, passed_by: Set[str]) -> bool:
        cancel = command("cancel", log.run.id, force=True, tenant=log.run.tenant)
        reason = (
            f"diverged: {divergence}. It goes on by itself when a worker starts with code that matches: "
            f"{way_out} Or end it with: {cancel}"
        )
        if not self._can_route:
            reason += " (No other worker was tried, as this backend lacks perdure.kernel.Routing.)"
        # This worker stays out of `passed_by`, so that it can act on a message at once.
        to = checks.blocking(log, "diverged", reason, passed_by=passed_by)
        if not (await log.commit_unless_mail(next=to)).ok:
            return False
        # A worker's start wakes the run, but not one that came just before the commit.
        if await self._others(log) - passed_by:
            await required_policies.wake_blocked(log.store, {log.run.agent})
        return True

    async def take_back(self) -> None:
        """Have this worker claim again the runs that it has passed on, if nobody else is left to try them."""
        store = self._store
        for tenant, run_id in sorted(self._wanted):
            await self._undo_decline(tenant, run_id)
        if not self._watched:
            return
        # Only workers that may execute any run are counted on. Taking a run back too soon costs a replay.
        reports = await missing_policies.reports(store)
        able = [
            each
            for each in await store.scheduler.workers()
            if each.format >= FORMAT and each.id not in reports
        ]
        for agent in sorted(self._watched):
            others = {each.id for each in able if agent in each.agents}
            await store.retrying(partial(self._routing.readmit, self._worker, agent, others))

    # A script's worker executes only its own threads. The others cannot know which, so it must tell them.

    async def decline(self, run: RunRecord) -> None:
        self._declined.setdefault(Claim.family(run.tenant, run.thread), set()).add((run.tenant, run.id))
        to = transition(Move.REQUEUE, run.status, passed_by={*run.passed_by, self._worker})
        await self._store.send(run.tenant, run.id, fence=Fence(run.epoch, run.seq), next=to)

    def want(self, family: str) -> None:
        """The script now executes this family of threads, whose runs it may have declined."""
        self._wanted |= self._declined.pop(family, set())

    async def _undo_decline(self, tenant: str, run_id: str) -> None:
        """Another worker may move the run meanwhile, so it stays wanted until a later look."""
        store = self._store
        run = await store.runs.get(tenant, run_id)
        if run is None or run.status.ended or self._worker not in run.passed_by:
            self._wanted.discard((tenant, run_id))
        elif run.status is Status.BLOCKED:
            to = transition(Move.RESUME, run.status)
            await store.send(tenant, run_id, fence=Fence(run.epoch, run.seq), next=to)
        else:
            await store.retrying(partial(self._routing.readmit, self._worker, run.agent, set()))


def _among(workers: Set[str], run: RunRecord) -> set[str]:
    """What the run's `passed_by` says of these workers. Without those that have gone, it stays short."""
    return {each for each in run.passed_by if each.removeprefix(FALLBACK) in workers}
