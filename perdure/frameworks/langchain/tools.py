"""Stands in for a tool during one call, once LangGraph has added the arguments that it injects."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import ToolMessage, convert_to_messages, messages_from_dict, messages_to_dict
from langchain_core.tools import BaseTool, ToolException
from langgraph.types import Command
from pydantic import ValidationError

from perdure.agents.foreign.langchain import LangChainTool, ToolError
from perdure.agents.guest import CallFailed, CallResult, GuestContext
from perdure.agents.guest_tools import Arguments
from perdure.frameworks.foreign_calls import as_data, call_tool, shown, shown_failure
from perdure.frameworks.langchain.inner_agents import watched_config
from perdure.frameworks.langchain.messages import to_content, to_parts
from perdure.kernel.core.errors import ConfigError

INTERRUPT = (
    "cannot be resumed in a durable agent. Give durable() an approval=, or use HumanInTheLoopMiddleware."
)


class ToolCall:
    def __init__(self, ctx: GuestContext, request: Any, tool: LangChainTool, needs_approval: bool) -> None:
        self._ctx = ctx
        self._original: BaseTool = request.tool
        self._asked = request.tool_call["args"]
        self._id = request.tool_call["id"]
        self._tool = tool
        self._needs_approval = needs_approval
        self.message: ToolMessage | None = None
        """What the model is told, once the call has ended."""

    def stand_in(self) -> BaseTool:
        tool = self._original.model_copy()
        vars(tool)["ainvoke"] = self._invoke
        return tool

    async def _invoke(self, call: Mapping[str, Any], config: Any) -> Any:
        given = call["args"]
        arguments = {
            name: each for name, each in self._asked.items() if name in given and given[name] is each
        }
        injected = {name: each for name, each in given.items() if name not in arguments}

        async def run(arguments: Arguments, extra: dict[str, Any]) -> Any:
            return await self._run({**arguments, **injected}, config, extra)

        try:
            result = await call_tool(self._ctx, self._tool, arguments, run, self._id, self._needs_approval)
        except CallFailed as failure:
            if failure.raised and not failure.extra.get("is_handled"):
                raise
            fixed = self._original.handle_tool_error
            text = fixed if failure.raised and isinstance(fixed, str) else shown_failure(failure)
            self.message = ToolMessage(text, tool_call_id=self._id, name=self._tool.name, status="error")
            return self.message
        return self._restored(result)

    async def _run(self, arguments: dict[str, Any], config: Any, extra: dict[str, Any]) -> Any:
        try:
            output = await self._tool.run(arguments, self._id, watched_config(config))
        except KeyError as error:
            if str(error).startswith("'__pregel"):  # only the graph's own tasks have these
                raise ConfigError(f"{self._tool.name} called interrupt(), which {INTERRUPT}") from None
            raise
        except (ToolException, ToolError, ValidationError) as error:
            extra["is_handled"] = bool(self._original.handle_tool_error) or not isinstance(
                error, ToolException
            )
            raise
        return self._recorded(output, extra)

    def _recorded(self, output: Any, extra: dict[str, Any]) -> Any:
        """Gives the content of the call's own message, and puts the rest of the output in `extra`."""
        messages: list[Any] = []
        for each in output if isinstance(output, list) else [output]:
            if isinstance(each, Command):
                update = dict(each.update or {})
                messages += convert_to_messages(update.pop("messages", []))
                extra.setdefault("commands", []).append({"update": update, "goto": each.goto})
            else:
                messages.append(each)
        own = next((each for each in messages if getattr(each, "tool_call_id", None) == self._id), None)
        if others := [each for each in messages if each is not own]:
            extra["messages"] = as_data(messages_to_dict(others))
        if own is None:
            return ""
        if own.artifact is not None:
            extra["artifact"] = as_data(own.artifact)
        return own.content if isinstance(own.content, str) else list(to_parts(own.content))

    def _restored(self, result: CallResult) -> Any:
        extra = result.extra
        self.message = ToolMessage(
            to_content(shown(result)),
            tool_call_id=self._id,
            name=self._tool.name,
            artifact=extra.get("artifact"),
        )
        if "commands" not in extra and "messages" not in extra:
            return self.message
        messages = [self.message, *messages_from_dict(extra.get("messages", []))]
        return [
            Command(update={"messages": messages}),
            *(Command(**each) for each in extra.get("commands", ())),
        ]
