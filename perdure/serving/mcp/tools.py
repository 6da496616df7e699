"""The tools that a client's model is shown: one for each agent, and three for the runs that it starts.

None of them settles a request. A model writes a tool's arguments, so only a form can speak for a person.
"""

from typing import Any

from perdure.agents.values import schema_of
from perdure.agents.workflow import Workflow
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import InvalidInput
from perdure.serving.gateway.params import Name, Params
from perdure.serving.gateway.views import Json

WAIT = "perdure_wait"
CANCEL = "perdure_cancel"
LIST = "perdure_runs"

_THREAD = {
    "type": "string",
    "description": "A name of your choice. Calls that give the same one continue one conversation.",
}


class OfRun(Params):
    run: Name


_OF_RUN = {"type": "object", "properties": {"run": {"type": "string"}}, "required": ["run"]}

RUN_TOOLS: dict[str, Json] = {
    WAIT: {
        "description": "Wait for a run that has not finished, and get its result. It starts nothing.",
        "inputSchema": _OF_RUN,
        "annotations": {"readOnlyHint": True},
    },
    CANCEL: {
        "description": "Stop a run. What it has done stays done.",
        "inputSchema": _OF_RUN,
        "annotations": {"idempotentHint": True},
    },
    LIST: {
        "description": "List your newest runs. A run goes on when its call times out or is cut off.",
        "inputSchema": {"type": "object", "properties": {}},
        "annotations": {"readOnlyHint": True},
    },
}


class OfferedTool:
    """An agent as a tool. `agent` is None if only a worker has it, and then any input is passed on."""

    def __init__(self, name: str, agent: AgentProtocol[Any] | None) -> None:
        self.name = name
        self._description = (agent and agent.profile.description) or f"Run {name}."
        kind = agent.profile.input if agent else Any
        self._input = None if kind is None else schema_of(kind)
        self._is_required = not (isinstance(agent, Workflow) and _has_default(agent))
        self._is_record = self._is_required and "properties" in (self._input or {})
        """Whether the input's own fields are the tool's arguments."""
        self._has_threads = not isinstance(agent, Workflow)

    def listed(self) -> Json:
        return {"name": self.name, "description": self._description, "inputSchema": self._schema()}

    def _schema(self) -> Json:
        if self._input and self._is_record:
            return self._input
        schema: Json = {"type": "object", "properties": {}, "additionalProperties": False}
        if self._input is not None:
            schema["properties"]["input"] = {key: each for key, each in self._input.items() if key != "$defs"}
            schema["required"] = ["input"] if self._is_required else []
            if "$defs" in self._input:  # references begin at the top of the whole schema
                schema["$defs"] = self._input["$defs"]
        if self._has_threads:
            schema["properties"]["thread"] = _THREAD
        return schema

    def input_and_thread(self, arguments: Json) -> tuple[Any, str | None]:
        """What a call's arguments ask for. The input itself is validated when the run starts."""
        if self._is_record:
            return arguments, None
        known = self._schema()["properties"]
        if unknown := [name for name in arguments if name not in known]:
            raise InvalidInput(
                f"{self.name} has no argument {unknown[0][:80]}. It takes: {', '.join(known) or 'none'}."
            )
        thread = arguments.get("thread")
        if not isinstance(thread, str | None):
            raise InvalidInput("The argument thread is no string. Give a name, or leave it out.")
        return arguments.get("input"), thread or None


def _has_default(workflow: Workflow[Any]) -> bool:
    return workflow.parameter is not None and workflow.parameter.default is not workflow.parameter.empty
