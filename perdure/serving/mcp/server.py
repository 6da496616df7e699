"""The SDK's server for one caller's session."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from perdure.capabilities.mcp import meta
from perdure.serving.gateway.errors import described
from perdure.serving.gateway.views import Json
from perdure.serving.mcp import results
from perdure.serving.mcp.call import Ask, Call, Peer
from perdure.serving.mcp.forms import form
from perdure.serving.mcp.outbox import Outbox
from perdure.serving.mcp.runs import CallerRuns
from perdure.serving.mcp.tools import RUN_TOOLS

TRANSPORT = "mcp"
"""The name under which limits apply."""

_VERSION = version("perdure")

Context = ServerRequestContext[Any, Any]
Handler = Callable[[Context, Any], Coroutine[Any, Any, Json]]


class _TaskUpdate(types.GetTaskRequestParams):
    input_responses: dict[str, types.ElicitResult]


def server_for(runs: CallerRuns, outbox: Outbox, ask: Ask | None = None) -> Server[Any]:
    """`ask` sends forms to an older client where the SDK has no connection to it, as over HTTP."""
    handlers = _Handlers(runs, outbox, ask)
    # No argument is mirrored in a header, so the SDK need not list the tools at each call to check that.
    server: Server[Any] = Server(meta.SERVER_NAME, version=_VERSION, get_tool_input_schema=lambda _: None)
    server.extensions[meta.TASKS] = {}
    methods: dict[str, tuple[type[types.RequestParams], Handler]] = {
        "tools/list": (types.PaginatedRequestParams, handlers.list_tools),
        "tools/call": (types.CallToolRequestParams, handlers.call_tool),
        "tasks/get": (types.GetTaskRequestParams, handlers.get_task),
        "tasks/update": (_TaskUpdate, handlers.update_task),
        "tasks/cancel": (types.CancelTaskRequestParams, handlers.cancel_task),
    }
    for name, (params, handler) in methods.items():
        server.add_request_handler(name, params, partial(_handle, handler))
    return server


def has_forms(capabilities: types.ClientCapabilities | None) -> bool:
    """An `elicitation` that names no mode means forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


async def _handle(handler: Handler, ctx: Context, params: Any) -> Json:
    """Call a handler in a task of its own, and give its errors as MCP's.

    The SDK cancels with anyio, which cancels every later `await` too. The runtime's clean-up, as after a
    start that is cut off, counts on being cancelled once.
    """
    task = asyncio.create_task(handler(ctx, params))
    try:
        await asyncio.wait([task])
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.gather(task, return_exceptions=True)
    try:
        return dict(results.sendable(task.result()))
    except MCPError:
        raise
    except Exception as error:
        status, problem = described(error)
        code = types.INVALID_PARAMS if status in (404, 422) else types.INTERNAL_ERROR
        raise MCPError(code, problem["message"], problem) from None


class _Handlers:
    def __init__(self, runs: CallerRuns, outbox: Outbox, ask: Ask | None) -> None:
        self._runs = runs
        self._outbox = outbox
        self._ask = ask

    async def list_tools(self, ctx: Context, _: types.PaginatedRequestParams) -> Json:
        agents = [tool.listed() for tool in self._runs.tools()]
        tools = [*agents, *({"name": name, **rest} for name, rest in RUN_TOOLS.items())]
        return {"tools": tools, "ttlMs": 0, "cacheScope": "private", "resultType": "complete"}

    async def call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> Json:
        runs = self._runs.of_user((params.meta or {}).get(meta.USER))
        return {"resultType": "complete", **await Call(runs, self._peer(ctx), params).result()}

    async def get_task(self, ctx: Context, params: types.GetTaskRequestParams) -> Json:
        peer = self._peer_with_tasks(ctx)
        run = await self._runs.get(params.task_id)
        to_ask = await self._runs.to_ask(run) if peer.has_forms else {}
        return results.detailed_task(run, {id: form(request) for id, request in to_ask.items()})

    async def update_task(self, ctx: Context, params: _TaskUpdate) -> Json:
        self._peer_with_tasks(ctx)
        await self._runs.settle_all(params.task_id, params.input_responses)
        return {}

    async def cancel_task(self, ctx: Context, params: types.CancelTaskRequestParams) -> Json:
        self._peer_with_tasks(ctx)
        await self._runs.cancel(params.task_id)
        return {}

    def _peer(self, ctx: Context) -> Peer:
        declared = ctx.session.client_capabilities
        report = ctx.session.report_progress
        will_get = partial(self._outbox.add, ctx.request_id)
        if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
            has_tasks = declared is not None and meta.TASKS in (declared.extensions or {})
            return Peer(has_tasks, has_forms(declared), None, report, will_get)
        ask = partial(_ask_on_connection, ctx) if has_forms(declared) else self._ask
        return Peer(False, ask is not None, ask, report, will_get)

    def _peer_with_tasks(self, ctx: Context) -> Peer:
        if not (peer := self._peer(ctx)).has_tasks:
            raise MCPError(
                types.MISSING_REQUIRED_CLIENT_CAPABILITY,
                f"Declare the extension {meta.TASKS} to use tasks.",
                {"requiredCapabilities": {"extensions": {meta.TASKS: {}}}},
            )
        return peer


async def _ask_on_connection(ctx: Context, run_id: str, request_id: str, shown: Json) -> types.ElicitResult:
    params = shown["params"]
    return await ctx.session.elicit_form(params["message"], params["requestedSchema"], ctx.request_id)
