"""Callers of `/mcp`: the official SDK's client, and bare requests."""

import asyncio
from contextlib import asynccontextmanager
from typing import Literal

import httpx2 as httpx
import mcp
from mcp import types
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.client.streamable_http import streamable_http_client

TASKS = "io.modelcontextprotocol/tasks"
TRUSTING = "/mcp?trust_forms=true"
_VERSION = "2026-07-28"


async def post(client, method, /, *, capabilities=None, path=TRUSTING, **params):
    """The response to one request, from a client that by default has tasks and forms."""
    meta = {
        types.PROTOCOL_VERSION_META_KEY: _VERSION,
        types.CLIENT_CAPABILITIES_META_KEY: (
            {"elicitation": {}, "extensions": {TASKS: {}}} if capabilities is None else capabilities
        ),
    }
    headers = {"mcp-protocol-version": _VERSION, "mcp-method": method, **client.headers}
    if name := params.get("name") or params.get("taskId"):
        headers["mcp-name"] = name
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta, **params}}
    return await client.site.http.post(path, json=body, headers=headers)


async def result(client, method, /, **params):
    reply = (await post(client, method, **params)).json()
    assert "result" in reply, reply
    return reply["result"]


@asynccontextmanager
async def connected(client, transport=None, path=TRUSTING, **options):
    async with (
        httpx.AsyncClient(headers=client.headers, timeout=60, trust_env=False, transport=transport) as http,
        mcp.Client(
            streamable_http_client(f"{client.site.url}{path}", http_client=http), **options
        ) as connection,
    ):
        yield connection


class Person:
    """Replies to each form in turn: with the content to accept, or with another action."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.forms = []

    async def __call__(self, context, form):
        self.forms.append(form)
        reply = self.replies.pop(0)
        if isinstance(reply, str):
            return types.ElicitResult(action=reply)
        return types.ElicitResult(action="accept", content=reply)


class _Created(types.Result):
    result_type: Literal["task"] = "task"
    task_id: str


class _Task(types.Result):
    status: str
    result: dict | None = None


_GET = mcp.Method("tasks/get", types.GetTaskRequestParams, _Task, name_param="taskId")


class Polling(ClientExtension):
    """The least that makes the SDK's client take a task. `on_task` is called when it gets one."""

    identifier = TASKS

    def __init__(self, on_task):
        self._on_task = on_task

    def claims(self):
        return [ResultClaim(result_type="task", model=_Created, resolve=self._resolve)]

    async def _resolve(self, created, context):
        await self._on_task(created.task_id)
        params = types.GetTaskRequestParams(task_id=created.task_id)
        while (task := await context.session.request(_GET, params)).status == "working":
            await asyncio.sleep(0.02)
        return types.CallToolResult.model_validate(task.result)
