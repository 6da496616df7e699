"""What a gateway needs of a runtime, and an application does not."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perdure.fabric.commands.origin import Origin
from perdure.fabric.run import RunState, state_of
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.register import EVERY_TENANT, RecordSet
from perdure.fabric.storage.store import Store
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.identity import Caller
from perdure.kernel.runtime.records import RequestRecord, RunRecord, WorkerRecord


class RuntimeInternals:
    """It has the tenant and the transport of the runtime that it is given."""

    def __init__(self, rt: Runtime) -> None:
        self._services, self._tenant, self._admission, self._worker = (
            rt._services,
            rt._tenant,
            rt._admission,
            rt._worker,
        )
        self._store, self._backend, self.codec = rt._store, rt._store.backend, rt._store.codec

    @property
    def agents(self) -> Mapping[str, AgentProtocol[Any]]:
        return self._services.agents

    @property
    def named_agents(self) -> Collection[str]:
        return self._services.named_agents

    def with_origin(self, origin: Origin) -> Runtime:
        """The same runtime, whose runs and schedules record how their caller came in."""
        access = replace(self._admission.access, origin=origin)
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

    async def state(self, run: RunRecord) -> RunState:
        return await state_of(self._services, run)

    async def request(self, id: str) -> RequestRecord | None:
        return await self._store.requests.get(self._tenant, id)

    async def workers(self) -> Sequence[WorkerRecord]:
        return await self._store.scheduler.workers()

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
