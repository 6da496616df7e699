"""An app on a loopback port, and a caller of it."""

import json
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx2 as httpx
from pydantic import TypeAdapter
from websockets.asyncio.client import connect

from perdure import Caller
from perdure.serving import Gateway, Identity, create_app
from perdure.serving.gateway.table import METHODS, STREAM
from perdure.serving.http.server import bound, listening


class Site:
    def __init__(self, url, http, gateway=None):
        self.url, self.http, self.gateway = url, http, gateway

    async def client(self, caller="owner", trust=None, tenant="default", roles=(), all_tenants=False):
        trust = trust or ("owner" if caller == "owner" else "user")
        identity = Identity(tenant, Caller(caller, trust, roles), all_tenants=all_tenants)
        token, _ = await self.gateway.tokens.issue(identity)
        return Client(self, token)


@asynccontextmanager
async def visiting(url, gateway=None):
    async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as http:
        yield Site(url, http, gateway)


@asynccontextmanager
async def served(rt, **options):
    gateway = rt if isinstance(rt, Gateway) else Gateway(rt)
    async with (
        listening(create_app(gateway, **options), bound("127.0.0.1", 0)) as url,
        visiting(url, gateway) as site,
    ):
        try:
            yield site
        finally:
            gateway.close()


class Client:
    def __init__(self, site, token):
        self.site, self.token = site, token
        self.headers = {"authorization": f"Bearer {token}"} if token else {}

    async def send(self, method, /, **params):
        """The response, whatever its status."""
        method = STREAM if method == STREAM.name else METHODS[method]
        named = {
            name: quote(params.pop(name), safe="") for name in list(params) if f"{{{name}}}" in method.path
        }
        given = {"json": params} if method.verb in ("POST", "PUT") else {"params": params}
        return await self.site.http.request(
            method.verb, "/v1" + method.path.format(**named), headers=self.headers, **given
        )

    async def call(self, method, /, **params):
        """The result, which must have the shape that the table gives."""
        response = await self.send(method, **params)
        assert response.status_code == 200, response.text
        TypeAdapter(METHODS[method].result).validate_python(response.json())
        return response.json()

    async def stream(self, id, cursor=None):
        headers = self.headers | ({"last-event-id": cursor} if cursor else {})
        async with self.site.http.stream(
            "GET", f"/v1/runs/{quote(id, safe='')}/stream", headers=headers
        ) as response:
            assert response.status_code == 200
            async for line in response.aiter_lines():
                if line.startswith("data: "):
                    yield json.loads(line[6:])

    async def until(self, id, kind):
        """The run's own first event of that kind. Its stream also has those of its children."""
        async for event in self.stream(id):
            if (event["run_id"], event["kind"]) == (id, kind):
                return event
        raise AssertionError(f"The stream had no {kind}.")

    def socket(self, **options):
        url = self.site.url.replace("http", "ws") + "/v1/rpc"
        return connect(url, additional_headers=self.headers, proxy=None, **options)


async def ask(socket, method, /, **params):
    await socket.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
    while "id" not in (message := json.loads(await socket.recv())):
        pass
    return message


async def over_a2a(client, agent, method, params, version="1.0"):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    headers = client.headers | {"a2a-version": version}
    return await client.site.http.post(f"/a2a/{agent}", json=body, headers=headers)
