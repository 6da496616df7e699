"""The context that a deputy is given."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from perdure.agents.agent import Agent
from perdure.agents.delegation import AgentTool, Handoff
from perdure.agents.deputy import Deputy
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.engine.turn import Turn
from perdure.fabric.log.changes import Draft
from perdure.fabric.log.ledger import Fact
from perdure.fabric.log.store import Data
from perdure.kernel.core.errors import Stopped, ToolFailed
from perdure.kernel.messaging.events import EventKind as Kind

if TYPE_CHECKING:
    from perdure.fabric.engine.execution import Execution


class DeputyTurn(Turn):
    """The `DeputyContext`."""

    def __init__(self, execution: "Execution") -> None:
        super().__init__(execution)
        deputy, agents = cast(Deputy, execution.agent), execution.services.agents
        if "acts_for" not in self._ledger.start:
            raise Stopped(f"Only the model of {deputy.principal} can start {deputy.name}.", "denied")
        if self.meta.agent not in agents:
            raise Stopped(
                f"The middleware of {self.meta.agent} applies here, and this worker lacks it. "
                "Add it to connect(agents=...).",
                "denied",
            )
        self._principal = cast(Agent[Any], agents[deputy.principal])

    def tool_names(self) -> Sequence[str]:
        return list(self._principal.tools)

    async def use(self, name: str, arguments: Data) -> Any:
        tool = self.tool(self._principal, name)
        nested = isinstance(tool, AgentTool) and isinstance(tool.agent, Deputy)
        if nested or isinstance(tool, Handoff) or tool is self._execution.conversation.reader:
            tool = ToolFailed(name, "NotHere", "A script cannot call this tool. Call it directly.")
        key = self._key("tool", name, arguments)
        if not isinstance(tool, ToolFailed):
            arguments = self._execution.log.values.decoded_arguments(tool, arguments)
        stored = self._stored(arguments, f"An argument of {name}")
        return self._codec.plain(await self._ask(self._effect(key, self._principal, name, stored, tool)))

    def compute(self, work: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        return self._ask(Computation(self._execution, self._key("compute", "step"), work))


class Computation(Effect):
    def __init__(self, execution: "Execution", key: str, work: Callable[[], Awaitable[Any]]) -> None:
        super().__init__(execution, key)
        self._work = work

    async def perform(self) -> Draft:
        return self.log.draft(Kind.VALUE_COMPUTED, {"key": self.key, "value": await self._work()}, "The step")

    def value(self, fact: Fact) -> Any:
        return fact.data["value"]
