"""The results that are on their way to one client.

A call only hands its result to the SDK. Whether that was then written, only the transport can tell.
"""

from contextlib import suppress

from mcp.types import RequestId

from perdure.kernel.core.errors import Unavailable
from perdure.serving.gateway import Session
from perdure.serving.gateway.handover import Handover


class Outbox:
    def __init__(self, session: Session) -> None:
        self.handover = Handover(session)
        self._runs: dict[RequestId | None, str] = {}
        """By a request's id, the run whose result is its reply."""

    def __bool__(self) -> bool:
        return bool(self._runs)

    async def add(self, request_id: RequestId | None, run_id: str) -> None:
        if await self.handover.begin_sending(run_id):
            self._runs[request_id] = run_id

    async def settle(self, request_id: RequestId | None, *, is_delivered: bool) -> None:
        """Record what became of the reply to a request."""
        if run_id := self._runs.pop(request_id, None):
            with suppress(Unavailable):  # an equal call then gets this result, and is told why
                await self.handover.end_sending(run_id, is_delivered=is_delivered)
