"""A server's tool as a `Tool`, and the tool with which a person signs in to see the others."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure.agents.json_schema import validated, validator
from perdure.capabilities.callers import credentials_prefix
from perdure.capabilities.mcp import meta, rounds
from perdure.capabilities.mcp.client import ServerClient
from perdure.capabilities.mcp.results import value_of
from perdure.capabilities.mcp.server import Server
from perdure.capabilities.mcp.sign_in import signed_in
from perdure.capabilities.mcp.tool_list import ToolList
from perdure.kernel.core.errors import NotAllowed, OutcomeUnknown
from perdure.kernel.runtime.register import Register
from perdure.kernel.tools.tool import Approval, Effect, ToolContext, ToolRules, ToolSpec


@dataclass
class Started:
    """What an `MCP` has on one event loop, while some runtime there uses it."""

    client: ServerClient
    tool_list: ToolList
    users: int = 0


class MCPTool:
    """Its timeout starts once connected, so connecting puts no call in doubt."""

    is_late = False
    """True if the server has added it since the worker started. It then gives way to a tool of its name."""

    def __init__(
        self,
        name: str,
        spec: ToolSpec,
        rules: ToolRules,
        approval: Approval | None,
        timeout: float,
        started: Callable[[], Started],
    ) -> None:
        """`name` is the server's own for it."""
        self.spec = spec
        self.rules = rules
        self._name = name
        self._approval = approval
        self._timeout = timeout
        self._started = started
        self._validator = validator(spec.schema)

    def validate(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return validated(arguments, self._validator)

    async def approval(self, arguments: Mapping[str, Any]) -> Approval | None:
        return self._approval

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        started = self._started()
        repeatable = self.rules.effect is not Effect.ONCE
        async with started.client.connection_for(ctx) as connection:
            request = {
                "name": self._name,
                "arguments": dict(arguments),
                "meta": _for_perdure(ctx, repeatable),
                "progress_callback": partial(_report, connection.server, ctx) if ctx.on_progress else None,
            }

            async def one_round(state: dict[str, Any]) -> Any:
                round = rounds.Round(
                    started.client, connection, ctx, state, request, self._timeout, repeatable
                )
                return await round.result()

            result = await signed_in(started.client, connection, ctx, one_round)
        await started.tool_list.after_call(ctx)
        return value_of(connection.server, result)

    async def cancel(self, ctx: ToolContext[Any]) -> None:
        assert ctx.resumed
        client = self._started().client
        async with client.connection_for(ctx) as connection:
            await rounds.cancel(client, connection, ctx.resumed.state)

    async def reconcile(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        raise OutcomeUnknown


class SignInTool(MCPTool):
    """Offered for a server that does not list its tools to a worker that has just started."""

    async def invoke(self, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> Any:
        started = self._started()
        tool_list = started.tool_list
        may_read = tool_list.may_read(ctx)
        if not may_read and not await tool_list.load(await ctx.host.store(Register)):
            raise NotAllowed(
                f"The tools of {started.client.label} are not known until an owner has signed in to it. "
                'With oauth={"tools_from": "anyone"}, anybody\'s sign-in will do.'
            )
        async with started.client.connection_for(ctx) as connection:

            async def list_tools(state: dict[str, Any]) -> None:
                await (tool_list.read_as(ctx) if may_read else connection.list_tools())

            await signed_in(started.client, connection, ctx, list_tools)
        return "The person is signed in, and the server's tools can be used."


def _for_perdure(ctx: ToolContext[Any], repeatable: bool) -> dict[str, Any]:
    """A `once` call's key gives one run, whatever becomes of it. See `RemoteTaskFailed`."""
    user = ascii([ctx.tenant, credentials_prefix(ctx.caller), ctx.in_group])
    return {
        meta.ID: ctx.idempotency_key,
        meta.RETRY: repeatable,
        meta.USER: hashlib.sha256(user.encode()).hexdigest(),
    }


async def _report(
    server: Server, ctx: ToolContext[Any], progress: float, total: float | None, message: str | None
) -> None:
    count = f"{progress:g} of {total:g}" if total else f"{progress:g}"
    ctx.progress(server.masked(message or count, every=True), progress / total if total else None)
