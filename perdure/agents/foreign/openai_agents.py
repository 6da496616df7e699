"""A function tool of OpenAI Agents'."""

import inspect
import json
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

from agents import FunctionTool, RunConfig, RunContextWrapper
from agents.function_schema import function_schema
from agents.tool import (
    ToolOriginType,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    get_function_tool_origin,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext as TheirContext
from agents.tool_guardrails import ToolInputGuardrailData, ToolOutputGuardrailData

from perdure.agents.foreign.base import ForeignTool, before_the_call, fields_of, inline_attachment
from perdure.agents.middleware import Withheld
from perdure.agents.threads import run_in_thread
from perdure.agents.values import resolved
from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.tools.tool import ToolContext

_OUTPUTS = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)


class _NoContext(BaseException):
    """An approval rule has asked for the run's context, which a tool's `approval` is not given."""


class _Unreadable:
    def __getattr__(self, name: str) -> Any:
        raise _NoContext


class OpenAIAgentsTool(ForeignTool):
    def __init__(self, tool: FunctionTool) -> None:
        self.name = tool.name
        self.description = tool.description
        self.schema = tool.params_json_schema
        self.timeout = tool.timeout_seconds
        self.tool = set_function_tool_failure_error_function(copy(tool), None)
        # The function is called directly if there is one. The SDK would run it in a thread that no worker
        # knows of, and would not tell the model which argument is wrong.
        self._fn: Any = getattr(tool, "__wrapped__", None)
        if self._fn is None:
            return
        if not (inspect.isroutine(self._fn) or inspect.isclass(self._fn)):
            self._fn = self._fn.__call__
        self._signature = function_schema(self._fn, use_docstring_info=False, strict_json_schema=False)
        self.blocking = not inspect.iscoroutinefunction(self._fn)
        self.parse = lambda arguments: fields_of(self._validated(arguments))

    def check(self) -> None:
        origin = get_function_tool_origin(self.tool)
        if origin and origin.type is ToolOriginType.AGENT_AS_TOOL:
            raise ConfigError(
                f"Tool {self.name} runs an agent, whose own calls would not be recorded. "
                "Give perdure.durable(agent) in place of agent.as_tool(...)."
            )
        if origin and origin.type is ToolOriginType.MCP:
            raise ConfigError(
                f"Tool {self.name} would report its MCP server's errors as results. "
                "Give the server as augments=[MCP(...)]."
            )

    def _validated(self, arguments: Mapping[str, Any]) -> Any:
        return self._signature.params_pydantic_model.model_validate_json(json.dumps(arguments))

    async def needs_approval(self, arguments: Mapping[str, Any]) -> bool:
        rule: Any = self.tool.needs_approval
        try:
            return bool(await resolved(rule(_Unreadable(), dict(arguments), "")) if callable(rule) else rule)
        except _NoContext:
            return True

    async def call(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any:
        context = TheirContext(
            ctx.deps,
            tool_name=self.name,
            tool_call_id=ctx.idempotency_key,
            tool_arguments=json.dumps(arguments),
        )
        with before_the_call():
            rule: Any = self.tool.is_enabled
            if not (await resolved(rule(RunContextWrapper(ctx.deps), None)) if callable(rule) else rule):
                raise NotExecuted(f"{self.name} is not enabled.")
        result = await self.run(context, arguments)
        items = result if isinstance(result, list) else [result]
        if items and all(isinstance(each, _OUTPUTS) for each in items):
            return [part(each.model_dump(exclude_none=True)) for each in items]
        return result

    async def run(self, context: TheirContext[Any], arguments: dict[str, Any]) -> Any:
        """Call the tool, between its guardrails."""
        agent: Any = context.agent
        with before_the_call():
            for guardrail in self.tool.tool_input_guardrails or ():
                verdict = await guardrail.run(ToolInputGuardrailData(context, agent))
                if objection := _objection(guardrail, verdict):
                    raise NotExecuted(objection)
        result = await (self._call_function if self._fn else self._invoke)(context, arguments)
        for check in self.tool.tool_output_guardrails or ():
            verdict = await check.run(ToolOutputGuardrailData(context, agent, result))
            if objection := _objection(check, verdict):
                raise Withheld(f"The call ran, so do not repeat it. {objection}")
        return result

    async def _call_function(self, context: TheirContext[Any], arguments: dict[str, Any]) -> Any:
        with before_the_call():
            args, kwargs = self._signature.to_call_args(self._validated(arguments))
        first = (context,) if self._signature.takes_context else ()
        call = partial(self._fn, *first, *args, **kwargs)
        return await resolved(await run_in_thread(call) if self.blocking else call())

    async def _invoke(self, context: TheirContext[Any], arguments: dict[str, Any]) -> Any:
        # A tool that was made by hand may wrap another, which makes text of its errors. This hears of them.
        swallowed: list[Any] = []
        context.run_config = copy(context.run_config) or RunConfig()
        context.run_config.tool_error_formatter = swallowed.append
        result = await self.tool.on_invoke_tool(context, json.dumps(arguments))
        if swallowed:
            raise swallowed[0].error
        return result


def _objection(guardrail: Any, verdict: Any) -> str | None:
    if verdict.behavior["type"] == "allow":
        return None
    return str(verdict.behavior.get("message") or f"The guardrail {guardrail.get_name()} objects.")


def part(item: Mapping[str, Any]) -> Text | Image | File:
    """A piece of a tool's output as our block. One that we have no block for becomes its JSON."""
    if isinstance(text := item.get("text"), str):
        return Text(text)
    return inline_attachment(item.get("image_url") or item.get("file_data")) or Text(json.dumps(item))
