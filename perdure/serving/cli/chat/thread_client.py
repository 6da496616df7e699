"""What a conversation needs of its thread, and how a runtime in this process provides it."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from perdure.fabric.run import RunState
from perdure.fabric.runtime import Runtime
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.messaging.events import StreamEvent
from perdure.serving.cli.request_prompt import RequestClient


class ThreadClient(Protocol):
    """Reads and changes one thread of one agent."""

    @property
    def request_client(self) -> RequestClient: ...
    @property
    def team(self) -> Collection[str]:
        """The agents that have a worker."""

    def can_settle(self, addressee: str | None) -> bool:
        """Whether the person at the terminal may settle a request for this addressee."""

    async def history(self, limit: int) -> list[dict[str, Any]]:
        """The last messages as JSON data, oldest first."""

    async def runs(self, limit: int) -> list[RunState]:
        """The last runs, newest first."""

    async def start(self, run_id: str, text: str) -> None: ...
    async def state(self, run_id: str) -> RunState: ...
    def stream(self, run_id: str, cursor: str | None) -> AsyncIterator[StreamEvent]: ...
    async def cancel(self, run_id: str) -> None: ...
    async def resume(self, run_id: str) -> None: ...


@dataclass(frozen=True)
class LocalThread:
    """A `ThreadClient` on a runtime in this process, whose user is the owner."""

    rt: Runtime
    team: Collection[str]
    agent: str
    thread: str

    @property
    def request_client(self) -> RequestClient:
        return self.rt

    def can_settle(self, addressee: str | None) -> bool:
        return True

    async def history(self, limit: int) -> list[dict[str, Any]]:
        return [plain(each) for each in await self.rt.history(self.agent, self.thread, limit=limit)]

    async def runs(self, limit: int) -> list[RunState]:
        return await self.rt.runs(agent=self.agent, thread=self.thread, limit=limit)

    async def start(self, run_id: str, text: str) -> None:
        await self.rt.start(self.agent, text, id=run_id, thread=self.thread)

    async def state(self, run_id: str) -> RunState:
        return await (await self.rt.get(run_id)).state()

    async def stream(self, run_id: str, cursor: str | None) -> AsyncIterator[StreamEvent]:
        async for event in (await self.rt.get(run_id)).stream(cursor):
            yield event

    async def cancel(self, run_id: str) -> None:
        await (await self.rt.get(run_id)).cancel("Ctrl-C")

    async def resume(self, run_id: str) -> None:
        await (await self.rt.get(run_id)).resume()
