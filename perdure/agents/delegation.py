"""The two ways in which one agent uses another: as a tool, or by handing the conversation over."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from perdure.agents.arriving import from_json
from perdure.agents.editing import Editing
from perdure.agents.script import ScriptWorkflow
from perdure.agents.signature import Signature, checked_identifier
from perdure.agents.tool import FunctionTool
from perdure.agents.workflow import Workflow
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import Trust
from perdure.kernel.storage.codec import ObjectCodec, holds_objects, visible
from perdure.kernel.tools.tool import Approval, Effect, ToolRules, ToolSpec


class AgentTool:
    """An agent or workflow as a tool: each call starts a child run.

    `agent` is None if only another worker has it.
    """

    def __init__(self, name: str, agent: AgentProtocol[Any] | None) -> None:
        self.agent = agent
        self.spec = ToolSpec(name, agent.profile.description if agent else "", {})
        self.rules = ToolRules(trust=agent.profile.trust if agent else Trust.PUBLIC)
        self._signature: Signature | None = None
        self.argument = "input"
        """The name of the argument that becomes the child's input."""

    @classmethod
    def for_model(cls, agent: AgentProtocol[Any]) -> "AgentTool":
        def takes(input: Any) -> None: ...

        def takes_nothing() -> None: ...

        takes.__annotations__["input"] = agent.profile.input
        if (
            isinstance(agent, Workflow)
            and agent.parameter
            and agent.parameter.default is not agent.parameter.empty
        ):
            takes.__defaults__ = (agent.parameter.default,)
        tool = cls(agent.name, agent)
        tool._signature = Signature(
            takes_nothing if agent.profile.input is None else takes, f"Agent {agent.name}"
        )
        tool.spec = ToolSpec(agent.name, agent.profile.description, tool._signature.schema)
        return tool

    @classmethod
    def for_script(cls, script: ScriptWorkflow, owner_agent: str) -> "AgentTool":
        assert script.parameter
        tool = cls(script.name, script.serving(owner_agent))
        tool.argument = script.parameter.name
        tool._signature = Signature(partial(script.fn, None), f"Workflow {script.name}")
        tool.spec = ToolSpec(script.name, script.profile.description, tool._signature.schema)
        return tool

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._signature:
            return self._signature.validate(arguments)
        input = visible(self._input(arguments))
        return {"input": self.agent.admit(input) if self.agent else input}

    def with_amounts(self, arguments: Mapping[str, Any]) -> Any:
        return self._signature.with_amounts(arguments) if self._signature else arguments

    def decoded(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._signature:
            return self._signature.decoded(arguments)
        if isinstance(self.agent, Workflow):
            return {name: from_json(value) for name, value in arguments.items()}
        return arguments

    def fix(self, arguments: Mapping[str, Any], codec: ObjectCodec) -> Mapping[str, Any]:
        if self._signature:
            return self._signature.fix(arguments, codec)
        if isinstance(self.agent, Workflow):
            return {"input": self.agent.fix(self._input(arguments), codec)}
        self.validate(arguments)
        return arguments

    def fix_edit(
        self, fixed: Mapping[str, Any], edited: Mapping[str, Any], codec: ObjectCodec
    ) -> Mapping[str, Any]:
        if self._signature:
            return self._signature.fix_edit(fixed, edited, codec)
        merged = Editing(codec).merged(fixed["input"], self._input(edited), self.fix(edited, codec)["input"])
        if isinstance(self.agent, Workflow) and holds_objects(merged):
            merged = codec.stored(self.agent.restore(merged))  # this renews its view
        return {"input": merged}

    def restore(self, fixed: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._signature:
            return self._signature.restore(fixed)
        if isinstance(self.agent, Workflow):
            return {"input": self.agent.restore(fixed["input"])}
        return self.validate(fixed)

    def _input(self, arguments: Mapping[str, Any]) -> Any:
        if arguments.keys() != {"input"}:
            raise InvalidInput(f"Agent {self.spec.name} takes one argument, input.")
        return arguments["input"]

    async def approval(self, arguments: Mapping[str, Any]) -> Sequence[Approval]:
        return ()


class Handoff(FunctionTool[[], Any]):
    """The tool that passes a conversation on.

    Once it completes, `target` answers in the run and its thread.
    """

    def __init__(self, target: AgentProtocol[Any] | str) -> None:
        self.target = checked_identifier(target if isinstance(target, str) else target.name, "An agent")

        async def transfer() -> str:
            return f"The conversation is now with {self.target}."

        about = "" if isinstance(target, str) else target.profile.description
        transfer.__doc__ = f"Hand the conversation over to {self.target}. {about}".strip()
        # The target's own tools are gated, so anybody may reach it.
        super().__init__(
            transfer, name=f"transfer_to_{self.target}"[:64], effect=Effect.READ, trust=Trust.PUBLIC
        )
