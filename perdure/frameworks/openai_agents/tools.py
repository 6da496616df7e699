"""The tools of an agent's copy: functions and sub-agents, each behind a recorded call."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import Any

from agents import Agent, FunctionTool, ItemHelpers
from agents.tool import default_tool_error_function, resolve_function_tool_failure_error_function
from agents.tool_context import ToolContext

from perdure.agents.content import Part
from perdure.agents.foreign.openai_agents import OpenAIAgentsTool, part
from perdure.agents.guest import CallFailed, CallResult, GuestContext
from perdure.agents.guest_tools import Arguments
from perdure.agents.values import resolved
from perdure.frameworks.foreign_calls import as_data, call_tool, shown, shown_failure
from perdure.frameworks.openai_agents.items import to_content
from perdure.infrastructure.providers.reply import json_object

Call = Callable[[ToolContext[Any], Arguments], Awaitable[CallResult]]


def function_tool(ctx: GuestContext, agent: Agent[Any], tool: FunctionTool, ours: OpenAIAgentsTool) -> Any:
    async def call(context: ToolContext[Any], arguments: Arguments) -> CallResult:
        needs_approval = tool.needs_approval
        if callable(needs_approval):
            rule = partial(asks_for_approval, tool, context, arguments)
            needs_approval = await ctx.compute(f"approval:{tool.name}", rule, bool, default=True)
        run = partial(run_tool, ours, context)
        return await call_tool(ctx, ours, arguments, run, context.tool_call_id, bool(needs_approval))

    return stand_in(agent, tool, call)


def subagent_tool(ctx: GuestContext, agent: Agent[Any], tool: FunctionTool) -> FunctionTool:
    async def call(context: ToolContext[Any], arguments: Arguments) -> CallResult:
        return await ctx.delegate(tool.name, arguments.get("input"), call_id=context.tool_call_id)

    return stand_in(agent, tool, call)


async def asks_for_approval(tool: FunctionTool, context: ToolContext[Any], arguments: Arguments) -> bool:
    rule = tool.needs_approval
    try:
        return bool(
            await resolved(rule(context, dict(arguments), context.tool_call_id)) if callable(rule) else rule
        )
    except Exception:  # as it may for arguments that are not valid. A person decides.
        return True


async def run_tool(
    tool: OpenAIAgentsTool, context: ToolContext[Any], arguments: Arguments, extra: dict[str, Any]
) -> Any:
    context.tool_arguments = json.dumps(arguments)  # its guardrails are to see a person's edit
    async with asyncio.timeout(tool.timeout):
        result = await tool.run(context, dict(arguments))
    return _as_blocks(context, result)


def _as_blocks(context: ToolContext[Any], result: Any) -> Any:
    """Our blocks for a result that the SDK would send as text, images and files. Any other becomes data."""
    assert context.tool_call is not None
    output = ItemHelpers.tool_call_output_item(context.tool_call, result)["output"]
    if not isinstance(output, str):
        return [part(each) for each in output]
    try:
        return as_data(result)
    except ValueError:  # the SDK would give the model any object's `str`
        return output


def stand_in(agent: Agent[Any], tool: FunctionTool, call: Call) -> FunctionTool:
    """Looks like `tool` to a model. Its approval, guardrails and timeout are left to `call`."""

    async def invoke(given: ToolContext[Any], text: str) -> Any:
        context = copy(given)
        context.agent = agent
        arguments = json_object(text or "{}")
        if arguments is None:
            return "InvalidArguments: The arguments were not a JSON object, so the call was not run."
        try:
            return _output(await call(context, arguments))
        except CallFailed as failure:
            describe = resolve_function_tool_failure_error_function(tool)
            if describe is default_tool_error_function or not failure.raised:
                return shown_failure(failure)
            if describe is None:
                raise
            return await resolved(describe(context, failure))

    return FunctionTool(
        tool.name, tool.description, tool.params_json_schema, invoke, tool.strict_json_schema, tool.is_enabled
    )


def _output(result: CallResult) -> Any:
    """A plain value is kept, as it may be the run's answer."""
    has_blocks = isinstance(result.value, list) and any(isinstance(each, Part) for each in result.value)
    if not (result.note or has_blocks or isinstance(result.value, Part)):
        return result.value
    content = to_content(shown(result))
    if isinstance(content, str):
        return content
    return [{**each, "type": each["type"].removeprefix("input_")} for each in content]
