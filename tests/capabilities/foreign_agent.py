"""An agent on the A2A SDK's own server, which acts on every copy of a message."""

import asyncio
import socket
from contextlib import asynccontextmanager

from a2a import types
from a2a.helpers import new_data_part, new_raw_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import Response

from perdure.serving.http.server import bound, listening


class Foreign(AgentExecutor):
    """A message's text says what to do. `heard` has each, and a `slow` task waits for `go_on`."""

    def __init__(self):
        self.heard, self.cancelled, self.tokens = [], [], set()
        self.go_on = asyncio.Event()
        self.store = InMemoryTaskStore()
        self.statuses = {}
        """For a word, the HTTP status of every request that holds it."""
        self.url = ""

    async def execute(self, context, queue):
        text = context.get_user_input()
        self.heard.append(text)
        if text == "chat":
            return await queue.enqueue_event(new_text_message("Hello"))
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        if text == "ask":
            return await task.requires_input(task.new_agent_message([types.Part(text="Which city?")]))
        if text == "fail":
            return await task.failed(
                task.new_agent_message([types.Part(text=f"No van for {min(self.tokens)}")])
            )
        if text == "slow":
            await task.start_work()
            await self.go_on.wait()
        parts = {
            "data": [new_data_part({"count": 2})],
            "picture": [types.Part(text="Look"), new_raw_part(b"\x00\xff", "image/png")],
            "token": [types.Part(text=f"It is {min(self.tokens)}")],
        }
        await task.add_artifact(parts.get(text, [types.Part(text="Di"), types.Part(text=f"d {text}")]))
        return await task.complete()

    async def cancel(self, context, queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()

    async def forget(self):
        context = ServerCallContext()
        for task in (await self.store.list(types.ListTasksRequest(), context)).tasks:
            await self.store.delete(task.id, context)

    def guarding(self, app):
        async def guarded(scope, receive, send):
            if scope["type"] != "http":
                return await app(scope, receive, send)
            self.tokens.add(dict(scope["headers"]).get(b"authorization", b"").decode())
            first = await receive()
            for word, status in self.statuses.items():
                if word.encode() in first.get("body", b""):
                    return await Response(status_code=status)(scope, receive, send)
            unread = [first]

            async def again():
                return unread.pop() if unread else await receive()

            return await app(scope, again, send)

        return guarded


@asynccontextmanager
async def foreign_agent(binding="JSONRPC", version="1.0"):
    """Its card names another address than its own, as many do: a port that is held, with no server."""
    agent = Foreign()
    decoy = socket.socket()
    decoy.bind(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{decoy.getsockname()[1]}/rpc"
    interface = {"url": url, "protocol_binding": binding, "protocol_version": version}
    card = types.AgentCard(
        name="courier",
        description="Delivers things.",
        version="1",
        supported_interfaces=[interface],
        capabilities={"streaming": True},
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[{"id": "track", "name": "Tracking", "description": "Finds a parcel.", "tags": ["post"]}],
    )
    handler = DefaultRequestHandler(agent, agent.store, card)
    routes = [
        *create_agent_card_routes(card),
        *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True),
        *create_rest_routes(handler, path_prefix="/rpc"),
    ]
    async with listening(agent.guarding(Starlette(routes=routes)), bound("127.0.0.1", 0)) as agent.url:
        try:
            yield agent
        finally:
            decoy.close()
            agent.go_on.set()
            await handler.aclose()
