"""All that an effect may use of its run. It knows no effect and no driver."""

from collections.abc import Callable
from typing import Any, cast

from perdure.agents.agent import Agent
from perdure.agents.registry import has_our_loop
from perdure.fabric.commands.origin import Origin
from perdure.fabric.engine.budget import BudgetTracker
from perdure.fabric.engine.in_flight import InFlight
from perdure.fabric.engine.policies import RunPolicies
from perdure.fabric.engine.prompt import PromptBuilder
from perdure.fabric.engine.run_pause import RunPause
from perdure.fabric.log.late_results import LateResults
from perdure.fabric.log.writer import RunLog
from perdure.fabric.services import Services
from perdure.fabric.telemetry.spans import RunTracer
from perdure.kernel.core.identity import RunMeta, stored_caller

_NOT_MADE = object()


class RunScope:
    def __init__(
        self,
        services: Services,
        log: RunLog,
        tracer: RunTracer | None,
        lease_unbroken_since: Callable[[float], bool],
    ) -> None:
        """`lease_unbroken_since` says whether the worker's leases have surely held since a monotonic time."""
        self.services = services
        self.log = log
        self.tracer = tracer
        self.lease_unbroken_since = lease_unbroken_since
        self.agent = services.agents[log.run.agent]
        self.meta = _meta(services, log)
        self.budget = BudgetTracker(log, self.agent.profile.budget)
        self.policies = RunPolicies(services, log, self.meta)
        self.prompt = PromptBuilder(services, log, self.meta, self.policies)
        self.in_flight = InFlight(log.mailbox)
        self.pause = RunPause(services.pauses, log, self.prompt.speaker)
        self.late_results = LateResults(log)
        rewinds = log.progress.start.get("rewinds")
        self.precedents = services.precedents(log.run.tenant, rewinds) if rewinds else None
        """Set in a rewind, and beneath one."""
        self._deps: Any = _NOT_MADE

    @property
    def gate_closed(self) -> bool:
        """Whether nothing new may start: a cancel is pending, the worker is leaving, or the lease is gone."""
        return self.log.mailbox.has_cancel or self.in_flight.draining or not self.log.held

    @property
    def cancel_pending(self) -> bool:
        """A cancel has been fetched, and the body has not been handed it yet."""
        return self.log.mailbox.has_cancel

    @property
    def cancel_requested(self) -> bool:
        """A cancel has come. Once the body has had it, the gate is open again for its clean-up."""
        return self.cancel_pending or self.log.progress.cancel is not None

    async def deps(self) -> Any:
        if self._deps is _NOT_MADE:
            deps = await self.services.deps_for(self.meta)
            if self._deps is _NOT_MADE:  # of two calls that asked at once, both get the first
                self._deps = deps
        return self._deps

    def agent_named(self, speaker: str | None) -> Agent[Any]:
        """The agent that has the conversation. If a deploy has removed it, the thread's own takes over."""
        own = cast("Agent[Any]", self.agent)
        if not speaker:
            return own
        missing = self.services.policy_check.missing
        if missing.own(speaker) and not missing.for_run(own.name):
            return own  # a deploy has removed the handoff, so nothing kept this worker from the run
        agent = self.services.agents.get(speaker)
        return agent if has_our_loop(agent) else own


def _meta(services: Services, log: RunLog) -> RunMeta:
    run = log.run
    start = log.progress.start
    # A script's tools must find what they keep for the conversation that it serves.
    home = start.get("acts_for") or {"agent": run.agent, "thread": run.thread}
    return RunMeta(
        run.id,
        run.tenant,
        home["thread"],
        stored_caller(start["caller"]),
        start["metadata"],
        agent=home["agent"],
        in_group=bool(Origin.of(start).group),
        host=services.host,
    )
