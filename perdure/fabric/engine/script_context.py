"""The `ctx` of a model's script, which calls tools as that model's agent would."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

from perdure.agents.agent import Agent
from perdure.agents.delegation import AgentTool, Handoff
from perdure.agents.script import ScriptWorkflow
from perdure.fabric.engine.agent_context import AgentContext
from perdure.fabric.engine.effects.simple import Computation
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.storage.store import Data
from perdure.kernel.core.errors import Stopped, ToolFailed


class ScriptContext(AgentContext):
    """The script's `ScriptTools`, which documents each member."""

    def __init__(self, scope: RunScope, replay: Replay) -> None:
        super().__init__(scope, replay)
        script = cast(ScriptWorkflow, scope.agent)
        agents = scope.services.agents
        if "acts_for" not in self._progress.start:
            raise Stopped(f"Only the model of {script.owner_agent} can start {script.name}.", "denied")
        if self.meta.agent not in agents:
            raise Stopped(
                f"The middleware of {self.meta.agent} applies here, and this worker lacks it. "
                "Add it to connect(agents=...).",
                "denied",
            )
        self._owner = cast(Agent[Any], agents[script.owner_agent])

    def tool_names(self) -> Sequence[str]:
        return list(self._owner.tools)

    async def use(self, name: str, arguments: Data) -> Any:
        tool = self.tool(self._owner, name)
        nested = isinstance(tool, AgentTool) and isinstance(tool.agent, ScriptWorkflow)
        if nested or isinstance(tool, Handoff) or tool is self._scope.prompt.reader:
            tool = ToolFailed(name, "NotHere", "A script cannot call this tool. Call it directly.")
        key = self._key("tool", name, arguments)
        if not isinstance(tool, ToolFailed):
            arguments = self._scope.log.values.decoded_arguments(tool, arguments)
        stored = self._stored(arguments, f"An argument of {name}")
        return self._codec.plain(await self._ask(self._effect(key, self._owner, name, stored, tool)))

    def compute(self, work: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        return self._ask(Computation(self._scope, self._key("compute", "step"), work))
