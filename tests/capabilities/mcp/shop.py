"""A server on the official SDK, on the test's own event loop, with an authorization server beside it."""

import asyncio
import base64
import hashlib
import json
import secrets
import socket
from contextlib import asynccontextmanager, nullcontext
from urllib.parse import parse_qsl, urlencode, urlsplit

import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import perdure
from perdure import Agent
from perdure.testing import FunctionModel, call
from tests.support.waiting import eventually

SECRET = "the-clients-own-secret"
FORM = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 1}, "colour": {"type": "string", "default": "red"}},
    "required": ["size"],
}
QUESTION = {"method": "elicitation/create", "params": {"message": "Which?", "requestedSchema": FORM}}
PAGE = {"mode": "url", "elicitationId": "1", "url": "https://shop.example/pay?id=7", "message": "Pay first."}


def said(value):
    text = value if isinstance(value, str) else json.dumps(value)
    return {"resultType": "complete", "content": [{"type": "text", "text": text}]}


class TaskParams(types.RequestParams):
    task_id: str
    input_responses: dict | None = None


class Shop:
    def __init__(self):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.url = f"{self.origin}/mcp"
        self.tools = {
            name: {"type": "object"} for name in ("whoami", "order", "ask", "pay", "build", "unlock")
        }
        self.calls = []
        self.meta = {}
        """That of the last call."""
        self.is_old = False
        """Whether it speaks the revision that has sessions."""
        self.is_down = False
        self.gives_up = asyncio.Event()
        self.task = {"status": "working"}
        self.polls = 0
        self.updates = []
        self.cancelled = []
        self.guards = ()
        """The methods that need a token, or "*"."""
        self.drops_calls = False
        self.on_token = lambda: None
        """Is called when a request with a good token arrives."""
        self.tokens = {}
        self.issued = []
        self._grants = {}
        self.bus = InMemorySubscriptionBus()
        self._listening = ListenHandler(self.bus)
        server = Server("shop", on_list_tools=self._list, on_call_tool=self._call)
        server.add_request_handler(
            "subscriptions/listen", types.SubscriptionsListenRequestParams, self._listening
        )
        for method in ("get", "update", "cancel"):
            server.add_request_handler(f"tasks/{method}", TaskParams, getattr(self, f"_{method}_task"))
        self._inner = server.streamable_http_app()

    async def _list(self, ctx, params):
        return types.ListToolsResult(
            tools=[types.Tool(name=name, input_schema=schema) for name, schema in self.tools.items()]
        )

    async def _call(self, ctx, params):
        self.calls.append(params.name)
        self.meta = params.meta or {}
        match params.name:
            case "later":
                return {**said("There is no result yet."), "_meta": {"perdure/unfinished": "mcp_1"}}
            case "whoami":
                token = ctx.request.headers["authorization"].split()[1]
                return said(f"{self.tokens[token]} with {token}")
            case "order" if not params.input_responses:
                asked = {"first": QUESTION, "second": {**QUESTION, "params": PAGE}}
                return {"resultType": "input_required", "inputRequests": asked, "requestState": "basket"}
            case "order":
                answers = {key: [each.action, each.content] for key, each in params.input_responses.items()}
                return said([params.request_state, answers])
            case "ask":
                return await self._ask(ctx, params.arguments.get("message", "Which?"))
            case "pay" if self.calls.count("pay") == 1:
                raise MCPError(-32042, "A visit is needed", {"elicitations": [PAGE]})
            case "build":
                return {"resultType": "task", **self._task(), "status": "working"}
            case "unlock":
                self.tools["extra"] = {"type": "object"}
                await ctx.session.send_notification(types.ToolListChangedNotification(), ctx.request_id)
        return said(f"did {params.name}")

    async def _ask(self, ctx, message):
        asking = asyncio.create_task(ctx.session.elicit_form(message, FORM, ctx.request_id))
        giving_up = asyncio.create_task(self.gives_up.wait())
        try:
            await asyncio.wait([asking, giving_up], return_when=asyncio.FIRST_COMPLETED)
            return said([message, asking.result().content] if asking.done() else "took the usual")
        finally:
            asking.cancel()
            giving_up.cancel()

    async def change_tools(self, **tools):
        self.tools = tools
        await self.bus.publish(ToolsListChanged())

    # Its one task.

    def _task(self):
        at = "2026-01-01T00:00:00Z"
        return {"taskId": "t-1", "createdAt": at, "lastUpdatedAt": at, "ttlMs": None, "pollIntervalMs": 10}

    async def _get_task(self, ctx, params):
        self.polls += 1
        if self.task is None:
            raise MCPError(-32602, "No such task")
        return {"resultType": "complete", **self._task(), **self.task}

    async def _update_task(self, ctx, params):
        self.updates.append(params.input_responses)
        if params.input_responses["q"].get("content", {}).get("size") == 13:
            raise MCPError(-32602, "That size is sold out")
        return {"resultType": "complete"}

    async def _cancel_task(self, ctx, params):
        self.cancelled.append(params.task_id)
        return {"resultType": "complete"}

    async def polled(self, times=2):
        enough = self.polls + times
        await eventually(lambda: self.polls >= enough)

    # OAuth.

    def sign_in(self, prompt, person):
        """What a browser does with the link in a prompt. Gives the address at which it ends."""
        [link] = [word for word in prompt.split() if word.startswith(f"{self.origin}/authorize")]
        query = dict(parse_qsl(urlsplit(link).query))
        code = secrets.token_hex(8)
        self._grants[code] = person, query["code_challenge"]
        return f"{query['redirect_uri']}?{urlencode({'code': code, 'state': query['state']})}"

    async def _oauth(self, request):
        path = request.url.path
        if path.startswith("/.well-known/oauth-protected-resource"):
            return {"resource": self.url, "authorization_servers": [self.origin]}
        if path.startswith("/.well-known/"):
            endpoints = {"authorization": "authorize", "token": "token", "registration": "register"}
            endpoints = {f"{name}_endpoint": f"{self.origin}/{path}" for name, path in endpoints.items()}
            return {"issuer": self.origin, "code_challenge_methods_supported": ["S256"], **endpoints}
        if path == "/register":
            return {"client_id": "registered", "token_endpoint_auth_method": "none"}
        form = dict(parse_qsl((await request.body()).decode()))
        if form["grant_type"] == "authorization_code":
            person, challenge = self._grants.pop(form["code"])
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == challenge
        elif form["grant_type"] == "refresh_token":
            person = self._grants.pop(form["refresh_token"])
        elif form.get("client_secret") == SECRET:
            person = "the service"
        else:
            return {"error": "invalid_client"}
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        self.tokens[access] = self._grants[refresh] = person
        self.issued += [access, refresh]
        return {"access_token": access, "refresh_token": refresh, "token_type": "Bearer"}

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._inner(scope, receive, send)
        request = Request(scope, receive)
        method = request.headers.get("mcp-method")
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        answer = self._inner
        if token in self.tokens:
            self.on_token()
        if request.url.path != "/mcp":
            body = await self._oauth(request)
            answer = JSONResponse(body, 400 if "error" in body else 200)
        elif self.is_down:
            answer = Response(status_code=503)
        elif ("*" in self.guards or method in self.guards) and token not in self.tokens:
            answer = Response(status_code=401, headers={"WWW-Authenticate": "Bearer"})
        elif self.is_old and method == "server/discover":
            answer = Response(status_code=404)
        elif self.drops_calls and method == "tools/call":
            await self._inner(scope, receive, lambda message: asyncio.sleep(0))
            for connection in list(self._web.server_state.connections):
                connection.transport.abort()
            return None
        return await answer(scope, receive, send)

    @asynccontextmanager
    async def serving(self):
        self._web = uvicorn.Server(uvicorn.Config(self, log_config=None, timeout_graceful_shutdown=1))
        self._web.capture_signals = nullcontext
        serving = asyncio.create_task(self._web.serve([self.socket]))
        await eventually(lambda: self._web.started)
        try:
            yield self
        finally:
            self._listening.close()
            self._web.should_exit = True
            await serving


def clerk(*augments, tools=()):
    """An agent whose input names the calls to make, one after another. It answers with the last result."""

    def reply(messages):
        since = max(index for index, each in enumerate(messages) if each.role == "user")
        calls = messages[since].text.split()
        made = sum(each.role == "tool" for each in messages[since:])
        if made == len(calls):
            return messages[-1].blocks[0].text
        name, _, arguments = calls[made].partition(":")
        return call(name, **json.loads(arguments or "{}"))

    return Agent("clerk", model=FunctionModel(reply), augments=augments, tools=tools)


def working(url, server, **settings):
    """A runtime whose every wait ends in a replay."""
    settings = {"poll": 0.05, "keep_parked": 0, **settings}
    return perdure.connect(url, agents=[clerk(server)], settings=settings)


async def next_request(run, after=None):
    async def is_new():
        state = await run.state()
        assert not state.status.ended, await run.result()
        return [each for each in state.requests if not after or each.id != after.id]

    [request] = await eventually(is_new)
    return request
