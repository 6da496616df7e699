"""Effects that touch nothing outside, and only record something."""

from collections.abc import Awaitable, Callable
from typing import Any

from perdure.fabric.engine.effects.base import BaseEffect, Next
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log import events, history
from perdure.fabric.log.events import DecodedEvent
from perdure.kernel.core.content import ChatMessage

_ONLY_ONCE = (
    "This reply has an equal call before this one, so it ran only once. Call again if a second is meant"
)


class Rejection(BaseEffect):
    """Tells the model that its answer will not do."""

    def __init__(self, scope: RunScope, key: str, why: str) -> None:
        super().__init__(scope, key)
        self._why = why

    async def prepare(self) -> Next:
        why = self.scope.services.error_text(self._why)
        return self.log.encode(events.OUTPUT_REJECTED({"key": self.key, "message": why}))

    def value(self, event: DecodedEvent) -> ChatMessage:
        return history.message(self.log.run.id, event.kind, event.data, self.log.store.codec)


class DuplicateCall(BaseEffect):
    """A call that stands twice in one reply of a model. The first runs, and both get its result."""

    def __init__(self, scope: RunScope, key: str, call_id: str, first: Call[Any]) -> None:
        super().__init__(scope, key)
        self._call_id = call_id
        self._first = first

    async def prepare(self) -> Next:
        first = self._first
        await self.wait_for(first.key, f"an equal call of {first.name}")
        assert first.ending is not None  # the loop gives up all of a reply's calls, or none
        outcome = first.ending.data
        ended: events.ToolEnded = {
            "key": self.key,
            "tool": first.name,
            "call_id": self._call_id,
            "duplicate_of": first.key,
            "attempt": 0,
            "note": _ONLY_ONCE,
        }
        if "result" in outcome:
            return self.log.encode(events.TOOL_COMPLETED({**ended, "result": outcome["result"]}))
        error: events.Error = {"type": outcome["type"], "message": outcome["message"]}
        return self.log.encode(events.TOOL_FAILED({**ended, **error}))

    def value(self, event: DecodedEvent) -> ChatMessage:
        return history.message(self.log.run.id, event.kind, event.data, self.log.store.codec)


class Computation(BaseEffect):
    """Work that changes nothing, and that a replay should not do again: a stretch of a model's script."""

    def __init__(self, scope: RunScope, key: str, work: Callable[[], Awaitable[Any]]) -> None:
        super().__init__(scope, key)
        self._work = work

    async def prepare(self) -> Next:
        value = await self._work()
        return self.log.encode(events.VALUE_COMPUTED({"key": self.key, "value": value}), "The step")

    def value(self, event: DecodedEvent) -> Any:
        return event.data["value"]
