"""The context that a run's body is given."""

from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any

from perdure.agents.agent import Agent
from perdure.agents.loop import Reply
from perdure.fabric import history
from perdure.fabric.ledger import call_key
from perdure.fabric.model_call import ModelCall, Rejection
from perdure.fabric.tool_call import ToolCall
from perdure.kernel.core.content import ChatMessage, ToolUse
from perdure.kernel.core.errors import ToolFailed
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.tools.tool import Tool

if TYPE_CHECKING:
    from perdure.fabric.execution import Execution


class RunContext:
    """The kernel's `Context`, and the model loop's `TurnContext`."""

    def __init__(self, execution: "Execution") -> None:
        self._execution, self._ledger, self._ask = execution, execution.log.ledger, execution.replay.ask
        self.meta = meta = execution.meta
        self.run_id, self.tenant, self.thread = meta.run_id, meta.tenant, meta.thread
        self.caller, self.metadata = meta.caller, meta.metadata

    def opening(self) -> ChatMessage:
        return history.message(
            self.run_id, Kind.RUN_STARTED, self._ledger.start, self._execution.log.store.codec
        )

    def infer(self, step: int, agent: Agent[Any], messages: Sequence[ChatMessage]) -> Awaitable[Reply]:
        return self._ask(ModelCall(self._execution, step, agent, messages))

    def act(
        self, step: int, index: int, agent: Agent[Any], call: ToolUse, tool: Tool | ToolFailed
    ) -> Awaitable[ChatMessage]:
        key = call_key(step, index)
        return self._ask(ToolCall(self._execution, key, tool, call.arguments or {}, agent.retries, call.id))

    def reject(self, step: int, why: str) -> Awaitable[ChatMessage]:
        return self._ask(Rejection(self._execution, f"reject:{step}", why))

    def rejected(self, step: int) -> bool:
        return f"reject:{step}" in self._ledger.rejected

    def forgiven(self, step: int) -> bool:
        return step <= self._ledger.forgiven
