"""The tools of an agent's MCP servers, each behind a recorded call."""

from copy import copy
from functools import partial
from typing import Any

from agents import Agent, FunctionTool, RunContextWrapper
from agents.tool_context import ToolContext

from perdure.agents.foreign.base import before_the_call
from perdure.agents.foreign.openai_agents import OpenAIAgentsTool
from perdure.agents.guest import CallResult, GuestContext
from perdure.agents.guest_tools import Arguments
from perdure.capabilities.mcp.failures import reported_failure
from perdure.frameworks.openai_agents.tools import asks_for_approval, run_tool, stand_in
from perdure.kernel.core.errors import NotExecuted


async def mcp_tools(ctx: GuestContext, agent: Agent[Any], context: RunContextWrapper[Any]) -> list[Any]:
    """The list is recorded, so that a replay needs no server."""

    async def listing() -> list[dict[str, Any]]:
        return [
            {
                "name": tool.name,
                "description": tool.description,
                "params_json_schema": tool.params_json_schema,
                "strict_json_schema": tool.strict_json_schema,
                "needs_approval": bool(tool.needs_approval),
            }
            for tool in await _listed(agent, context, [])
        ]

    return [_mcp_tool(ctx, agent, each) for each in await ctx.compute(f"mcp:{agent.name}", listing)]


def _mcp_tool(ctx: GuestContext, agent: Agent[Any], listed: dict[str, Any]) -> FunctionTool:
    name = listed["name"]

    async def find(context: ToolContext[Any], errors: list[str]) -> Any:
        for tool in await _listed(agent, context, errors):
            if tool.name == name:
                return tool
        raise NotExecuted(f"No MCP server has the tool {name} any more.")

    async def call(context: ToolContext[Any], arguments: Arguments) -> CallResult:
        async def rule() -> bool:
            return await asks_for_approval(await find(context, []), context, arguments)

        async def run(arguments: Arguments, extra: dict[str, Any]) -> Any:
            errors: list[str] = []
            with before_the_call():
                tool = OpenAIAgentsTool(await find(context, errors))
            result = await run_tool(tool, context, arguments, extra)
            if errors:
                raise reported_failure(errors[0])
            return result

        asks = listed["needs_approval"] and await ctx.compute(f"approval:{name}", rule, bool, default=True)
        return await ctx.call(name, arguments, run, call_id=context.tool_call_id, needs_approval=asks)

    never_called: Any = None
    return stand_in(agent, FunctionTool(**listed, on_invoke_tool=never_called), call)


async def _listed(agent: Agent[Any], context: RunContextWrapper[Any], errors: list[str]) -> list[Any]:
    """The servers' tools. The SDK gives a server's error as a result, so its text is added to `errors`."""

    async def call_tool(server: Any, *arguments: Any, **options: Any) -> Any:
        result = await server.call_tool(*arguments, **options)
        if result.is_error:
            errors.append("\n".join(each.text for each in result.content if each.type == "text"))
        return result

    def watched(server: Any) -> Any:
        view = copy(server)
        view.list_tools = server.list_tools
        view.call_tool = partial(call_tool, server)
        return view

    return await agent.clone(mcp_servers=list(map(watched, agent.mcp_servers))).get_mcp_tools(context)
