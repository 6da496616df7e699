"""The `ctx` of the model loop. Its effects are keyed by position, so a changed agent cannot disturb a run."""

from collections.abc import Awaitable, Sequence
from typing import Any

from perdure.agents.agent import Agent
from perdure.agents.allocator import READ_ON
from perdure.agents.delegation import AgentTool
from perdure.agents.gate import why_hidden
from perdure.agents.loop import Reply
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.model import ModelCall
from perdure.fabric.engine.effects.simple import DuplicateCall, Rejection
from perdure.fabric.engine.effects.tool import ToolCall
from perdure.fabric.engine.workflow_context import WorkflowContext
from perdure.fabric.log import history
from perdure.fabric.log.events import call_key
from perdure.fabric.storage.store import Data
from perdure.kernel.core.content import ChatMessage, ToolUse
from perdure.kernel.core.errors import NotAllowed, ToolFailed
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.tools.native import HostedTool
from perdure.kernel.tools.tool import Effect, Tool


class AgentContext(WorkflowContext):
    """The model loop's `TurnContext`, which documents each member."""

    _once_calls: list[Call[Any]]
    """The last reply's `once` calls that have not been hashed yet."""
    _by_arguments: dict[str, Call[Any]]
    """The first of its `once` calls with each digest."""

    def opening(self) -> ChatMessage:
        return history.message(self.run_id, Kind.RUN_STARTED, self._progress.start, self._codec)

    def infer(self, step: int, messages: Sequence[ChatMessage]) -> Awaitable[Reply]:
        return self._ask(ModelCall(self._scope, step, messages))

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
        progress = self._progress.effects.get(key)
        if first is effect or (progress and (progress.attempt or progress.child or progress.requests)):
            return self._ask(effect)
        return self._ask(DuplicateCall(self._scope, key, call.id, first))

    def _first_equal(self, effect: Call[Any]) -> Call[Any]:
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
    ) -> Call[Any]:
        # A deploy may have turned a tool into an agent, or the reverse. What has begun is seen through.
        progress = self._progress.effects.get(key)
        if progress and progress.child:
            tool = tool if isinstance(tool, AgentTool) else AgentTool(name, None)
        elif progress and progress.attempt and isinstance(tool, AgentTool):
            tool = ToolFailed(name, "UnknownTool", "This tool was replaced during the call.")
        effect: Call[Any]
        if isinstance(tool, AgentTool):
            effect = ChildCall(self._scope, key, tool, arguments, call_id)
        else:
            effect = ToolCall(self._scope, key, tool, arguments, agent.retries, call_id)
        effect.agent = agent
        return effect

    def tool(self, agent: Agent[Any], name: str) -> Tool | AgentTool | ToolFailed:
        tools = agent.tools
        policies = self._scope.policies.of(agent)
        tool = tools.get(name) or (self._scope.prompt.reader if name == READ_ON else None)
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
        return self._ask(Rejection(self._scope, f"reject:{step}", why))

    def rejected(self, step: int) -> bool:
        return f"reject:{step}" in self._progress.rejected

    def steered(self, step: int) -> bool:
        return step + 1 in self._progress.notes

    def resumed_after(self, step: int) -> bool:
        return step <= self._progress.resumed_at_step
