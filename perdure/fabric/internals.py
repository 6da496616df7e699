"""All that `serving` needs of the fabric beyond what an application does.

`RuntimeInternals` gives the private parts of one runtime. The other names in `__all__` are the types,
constants and functions that go with them. import-linter keeps `serving` from importing those from their own
modules, so this file is the whole list of what a change to the fabric can break there.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perdure.fabric.commands import finding, replies, schedules
from perdure.fabric.commands.bulk import (
    MAX_BATCH,
    MAX_RATE,
    MIN_RATE,
    RATE,
    Batch,
    BatchOptions,
    why_not_resume,
)
from perdure.fabric.commands.entitlement import is_addressee, objection
from perdure.fabric.commands.filters import RunFilters, checked
from perdure.fabric.commands.origin import Origin, is_live, member_key, store_members
from perdure.fabric.commands.ownership import check_is_no_childs, prefix_of
from perdure.fabric.commands.restoring import hold_unfinished_runs
from perdure.fabric.commands.rewinding import why_not_rewind
from perdure.fabric.commands.schedules import Overlap, Schedule
from perdure.fabric.commands.settle import Request, requests_from
from perdure.fabric.commands.starting import AgentRef, Start, agent_name
from perdure.fabric.commands.undelivered import Claim, Undelivered
from perdure.fabric.evaluation.comparing import Difference
from perdure.fabric.evaluation.evaluator import Check
from perdure.fabric.log.decisions import settling_commands
from perdure.fabric.log.events import call_key, is_call_key
from perdure.fabric.log.first_event import Labels, labels_of
from perdure.fabric.log.history import HistoryItem, history_items
from perdure.fabric.policy_record import missing_policies, required_policies
from perdure.fabric.policy_record.missing_policies import Missing
from perdure.fabric.recordings import reading
from perdure.fabric.recordings.format import Recording
from perdure.fabric.recordings.values import Packer
from perdure.fabric.run import Run, RunState, state_of
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.hints import WakeFlag
from perdure.fabric.storage.pauses import Pause, pauses_in_force
from perdure.fabric.storage.register import DELIVERY_SHELF, EVERY_TENANT, TOKEN_SHELF, RecordSet
from perdure.fabric.storage.store import Data, Store, logger, new_id
from perdure.fabric.storage.subjects import SIGNAL
from perdure.fabric.telemetry.measures import COST, DOWNTIME, MEASURES, RETRIEVAL
from perdure.fabric.views import conversation, dead_letters, metrics
from perdure.fabric.views.fleet import STRANDED, Fleet, blocked_runs, survey
from perdure.fabric.views.metrics import Metric
from perdure.fabric.views.replay_check import ReplayReport, check_unfinished
from perdure.fabric.views.stats import Figure, Stats
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.identity import Caller
from perdure.kernel.runtime.records import RequestRecord, RunRecord, WorkerRecord

__all__ = [
    "COST",
    "DELIVERY_SHELF",
    "DOWNTIME",
    "MAX_BATCH",
    "MAX_RATE",
    "MEASURES",
    "MIN_RATE",
    "RATE",
    "RETRIEVAL",
    "SIGNAL",
    "STRANDED",
    "TOKEN_SHELF",
    "AgentRef",
    "Batch",
    "BatchOptions",
    "Check",
    "Claim",
    "Data",
    "Difference",
    "Figure",
    "Fleet",
    "HistoryItem",
    "Metric",
    "Missing",
    "Origin",
    "Overlap",
    "Pause",
    "RecordSet",
    "Recording",
    "ReplayReport",
    "Request",
    "RunFilters",
    "RuntimeInternals",
    "Schedule",
    "Stats",
    "Store",
    "Undelivered",
    "WakeFlag",
    "agent_name",
    "blocked_runs",
    "call_key",
    "check_is_no_childs",
    "conversation",
    "dead_letters",
    "history_items",
    "hold_unfinished_runs",
    "is_addressee",
    "is_call_key",
    "is_live",
    "logger",
    "member_key",
    "missing_policies",
    "new_id",
    "objection",
    "pauses_in_force",
    "prefix_of",
    "record_run",
    "replies",
    "requests_from",
    "required_policies",
    "schedules",
    "settling_commands",
    "store_members",
    "survey",
    "why_not_resume",
    "why_not_rewind",
]


async def record_run(run: Run[Any]) -> Recording:
    """An ended run as a test case, through its runtime's `redact`."""
    run._admission.access.require_owner("record a run, as that shows every call's arguments and result")
    packer = Packer(run._store.codec, run._services.redactor.redact)
    return await reading.of_ended_run(run._store, run._tenant, run.id, packer)


class RuntimeInternals:
    """What serving may use of a runtime, with that runtime's tenant and transport."""

    def __init__(self, rt: Runtime) -> None:
        self._rt = rt
        self._services = rt._services
        self._tenant = rt._tenant
        self._admission = rt._admission
        self._worker = rt._worker
        self._store = rt._store
        self.codec = rt._store.codec

    @property
    def agents(self) -> Mapping[str, AgentProtocol[Any]]:
        return self._services.agents

    @property
    def named_agents(self) -> Collection[str]:
        return self._services.named_agents

    def with_origin(self, origin: Origin, *, is_visitor: bool) -> Runtime:
        """The same runtime, whose runs, schedules and pauses record how their caller came in."""
        access = replace(self._admission.access, origin=origin, is_visitor=is_visitor)
        return Runtime(self._services, self._worker, self._tenant, access)

    @property
    def augments(self) -> Sequence[Augment]:
        return self._services.augments

    @property
    def store(self) -> Store:
        return self._store

    def now(self) -> float:
        return self._store.clock.now()

    async def run(self, id: str) -> RunRecord | None:
        return await self._store.runs.get(self._tenant, id)

    async def runs(self, **filters: Any) -> Sequence[RunRecord]:
        return await self._store.runs.find(self._tenant, **filters)

    async def find(
        self, filters: RunFilters, prefix: str | None, after: str | None, limit: int
    ) -> Sequence[RunRecord]:
        """As `Runtime.runs`. With a `prefix`, only the roots whose thread begins with it."""
        wanted = replace(checked(self._store, filters), prefix=prefix)
        return await finding.find(self._store, self._tenant, wanted, after, limit)

    async def failures(self, seconds: float, agent: str | None) -> dict[str, int]:
        """As `Stats.failures`, but of every run that started within these last seconds, from their rows."""
        return await finding.failures(self._store, self._tenant, agent, self.now() - seconds)

    async def state(self, run: RunRecord) -> RunState:
        return await state_of(self._services, run)

    async def labels(self, run: RunRecord) -> Labels:
        return await labels_of(self._store, self._tenant, run.id)

    def scheduled_start(self, agent: str, input: Any, caller: Caller, thread: str | None = None) -> Start:
        """The pattern of a schedule's runs. Raises `InvalidInput` if the agent is here, and refuses it."""
        return self._rt._scheduled_start(agent, input, {"caller": caller, "thread": thread})

    async def request(self, id: str) -> RequestRecord | None:
        return await self._store.requests.get(self._tenant, id)

    async def workers(self) -> Sequence[WorkerRecord]:
        return await self._store.scheduler.workers()

    async def tenants(self) -> list[str]:
        """As `Runtime.tenants`, for a caller whose right to know has been checked."""
        return [name async for name in self._store.tenants()]

    async def metrics(self) -> list[Metric]:
        """Those of all tenants, for a caller whose right to know has been checked."""
        return await metrics.read(self._store, self._services.agents)

    async def check_replay(self, tenant: str | None) -> ReplayReport:
        """Replay the unfinished runs of one tenant or, with None, of all."""
        return await check_unfinished(self._services, tenant)

    async def count(self, caller: Caller) -> None:
        """Count one call against the rates. Raises `Refused`."""
        await self._admission.count(caller)

    def common_records(self, name: str) -> RecordSet:
        """For what must be found before its tenant is known."""
        return RecordSet(self._store, EVERY_TENANT, name)

    async def check_executable(self, agent: str) -> None:
        """Raises `ConfigError` if neither this worker nor a live one has the agent's recorded policies."""
        await self._services.policy_check.check_executable(agent)

    async def drain(self) -> None:
        if self._worker:
            await self._worker.stop()
