"""A call that stands twice in one reply of a model. It runs once, and both get its result."""

from typing import TYPE_CHECKING, Any

from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.engine.effects.gated import GatedCall
from perdure.fabric.log import history
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact
from perdure.kernel.core.content import ChatMessage
from perdure.kernel.messaging.events import EventKind as Kind

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution

_NOTE = "This reply has an equal call before this one, so it ran only once. Call again if a second is meant"


class DuplicateCall(Effect):
    def __init__(self, execution: "Execution", key: str, call_id: str, first: GatedCall[Any]) -> None:
        super().__init__(execution, key)
        self._call_id = call_id
        self._first = first

    async def perform(self) -> Draft:
        first = self._first
        await self.wait_for(first.key, f"an equal call of {first.name}")
        assert first.ending is not None  # the loop gives up all of a reply's calls, or none
        outcome = {
            name: first.ending.data[name]
            for name in ("result", "type", "message")
            if name in first.ending.data
        }
        labels = {"key": self.key, "tool": first.name, "call_id": self._call_id, "duplicate_of": first.key}
        kind = Kind.TOOL_COMPLETED if "result" in outcome else Kind.TOOL_FAILED
        return self.log.draft(kind, {**labels, "attempt": 0, **outcome, "note": _NOTE})

    def value(self, fact: Fact) -> ChatMessage:
        return history.message(self.log.run.id, fact.kind, fact.data, self.log.store.codec)
