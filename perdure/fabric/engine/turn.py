"""The context that the model loop is given."""

from collections.abc import Awaitable, Sequence
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.allocator import READ_ON
from perdure.agents.delegation import AgentTool
from perdure.agents.gate import why_hidden
from perdure.agents.loop import Reply
from perdure.fabric.engine.context import RunContext
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.duplicate import DuplicateCall
from perdure.fabric.engine.effects.gated import GatedCall
from perdure.fabric.engine.effects.model_call import ModelCall, Rejection
from perdure.fabric.engine.effects.tool_call import ToolCall
from perdure.fabric.log import history
from perdure.fabric.log.ledger import call_key
from perdure.fabric.log.store import Data
from perdure.kernel.core.content import ChatMessage, ToolUse
from perdure.kernel.core.errors import NotAllowed, ToolFailed
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.tools.native import HostedTool
from perdure.kernel.tools.tool import Effect, Tool


class Turn(RunContext):
    """The loop's `TurnContext`."""

    _once_calls: list[GatedCall[Any]]
    """Those of the last reply."""
    _by_arguments: dict[str, GatedCall[Any]]

    def opening(self) -> ChatMessage:
        return history.message(self.run_id, Kind.RUN_STARTED, self._ledger.start, self._codec)

    def infer(self, step: int, messages: Sequence[ChatMessage]) -> Awaitable[Reply]:
        return self._ask(ModelCall(self._execution, step, messages))

    def act(
        self, step: int, index: int, agent: Agent[Any], call: ToolUse, tool: Tool | AgentTool | ToolFailed
    ) -> Awaitable[ChatMessage]:
        key = call_key(step, index)
        effect = self._effect(key, agent, call.name, call.arguments or {}, tool, call.id)
        if index == 0:
            self._once_calls = []
            self._by_arguments = {}
        if isinstance(tool, ToolFailed) or tool.rules.effect is not Effect.ONCE:
            return self._ask(effect)
        first = self._first_equal(effect)
        # A call that an older release has begun is seen through.
        trail = self._ledger.trails.get(key)
        if first is effect or (trail and (trail.attempt or trail.child or trail.requests)):
            return self._ask(effect)
        return self._ask(DuplicateCall(self._execution, key, call.id, first))

    def _first_equal(self, effect: GatedCall[Any]) -> GatedCall[Any]:
        """The reply's first call that is equal to this one. Most replies have one call, and hash nothing."""
        if not (self._once_calls or self._by_arguments):
            self._once_calls.append(effect)
            return effect
        for each in [*self._once_calls, effect]:
            first = self._by_arguments.setdefault(each.digest_as_asked(), each)
        self._once_calls = []
        return first

    def _effect(
        self,
        key: str,
        agent: Agent[Any],
        name: str,
        arguments: Data,
        tool: Tool | AgentTool | ToolFailed,
        call_id: str = "",
    ) -> GatedCall[Any]:
        # A deploy may have turned a tool into an agent, or the reverse. What has begun is seen through.
        trail = self._ledger.trails.get(key)
        if trail and trail.child:
            tool = tool if isinstance(tool, AgentTool) else AgentTool(name, None)
        elif trail and trail.attempt and isinstance(tool, AgentTool):
            tool = ToolFailed(name, "UnknownTool", "This tool was replaced during the call.")
        effect: GatedCall[Any]
        if isinstance(tool, AgentTool):
            effect = ChildCall(self._execution, key, tool, arguments, call_id)
        else:
            effect = ToolCall(self._execution, key, tool, arguments, agent.retries, call_id)
        effect.agent = agent
        return effect

    def tool(self, agent: Agent[Any], name: str) -> Tool | AgentTool | ToolFailed:
        tools, policies = agent.tools, self._execution.governance.policies(agent)
        tool = tools.get(name) or (self._execution.conversation.reader if name == READ_ON else None)
        hidden = tool and why_hidden(tool, self.meta, policies)
        if tool and not (hidden or isinstance(tool, HostedTool)):
            return tool
        offered = ", ".join(name for name, each in tools.items() if not why_hidden(each, self.meta, policies))
        failure = ToolFailed(
            name, "UnknownTool", f"There is no tool {name[:100]!r}. Tools: {offered or 'none'}."
        )
        # The log gets the true reason, and the model does not learn that the tool exists.
        failure.__cause__ = NotAllowed(hidden) if hidden else None
        return failure

    def reject(self, step: int, why: str) -> Awaitable[ChatMessage]:
        return self._ask(Rejection(self._execution, f"reject:{step}", why))

    def rejected(self, step: int) -> bool:
        return f"reject:{step}" in self._ledger.rejected

    def steered(self, step: int) -> bool:
        return step + 1 in self._ledger.notes

    def forgiven(self, step: int) -> bool:
        return step <= self._ledger.forgiven
