"""A thread behind a gateway."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, NoReturn
from urllib.parse import quote

from pydantic import TypeAdapter

from perdure.fabric.internals import Request, is_addressee
from perdure.fabric.run import RunState
from perdure.kernel.core import errors
from perdure.kernel.core.errors import ConfigError, PerdureError, Unavailable
from perdure.kernel.core.identity import stored_caller
from perdure.kernel.messaging.events import EventKind, StreamEvent
from perdure.serving import long_numbers
from perdure.serving.gateway.params import MAX_PAGE
from perdure.serving.gateway.table import METHODS, STREAM, Method

try:
    import httpx2 as httpx
except ModuleNotFoundError:
    raise ConfigError("--gateway needs httpx2. Install Perdure with its [server] extra.") from None

Json = dict[str, Any]

READ_TIMEOUT = 45
"""The seconds of silence after which a connection counts as lost: three of the gateway's heartbeats."""
RETRY_SECONDS = 30
"""How long a call is repeated while the gateway is away: enough for it to restart."""
RETRY_PAUSE = 0.5
"""The seconds between those tries. One person's chat is no load, so there is no backoff."""

_ERRORS: dict[str, type[PerdureError]] = {
    "invalid_input": errors.InvalidInput,
    "already_settled": errors.AlreadySettled,
    "not_found": errors.RunNotFound,
    "unavailable": Unavailable,
}
_KINDS = {kind.value: kind for kind in EventKind}
_STATE = TypeAdapter(RunState)
_REQUEST = TypeAdapter(Request)
_WITHHELD: Json = {
    **dict.fromkeys(["result", "message", "name", "topic"], "(withheld)"),
    "arguments": {},
    "type": "error",
    "value": None,
    "input": None,
    "followers": 0,
    "reason": "",
}
"""What stands for the fields of an event that only owners get."""


@asynccontextmanager
async def connect_gateway(url: str, agent: str, thread: str) -> AsyncIterator["RemoteThread"]:
    token = os.environ.get("PERDURE_TOKEN", "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError("--gateway needs a token in PERDURE_TOKEN. `perdure token issue` gives one.")
    base = None
    with suppress(httpx.InvalidURL):
        base = httpx.URL(url.rstrip("/") + "/v1")
    if base is None or base.scheme not in ("http", "https") or not base.host or base.userinfo:
        raise ConfigError("--gateway is no gateway's URL. Give one such as http://127.0.0.1:8000.")
    headers = {"authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(base_url=base, headers=headers, timeout=READ_TIMEOUT) as http:
        remote = RemoteThread(http, agent, thread)
        await remote.sign_in()
        yield remote


class _Everyone(frozenset[str]):
    """A set that has every agent. Which of them have a worker is the gateway's concern."""

    def __contains__(self, agent: object) -> bool:
        return True


class RemoteThread:
    """A `ThreadClient`, and its `RequestClient`, over a gateway's HTTP API."""

    team = _Everyone()

    def __init__(self, http: httpx.AsyncClient, agent: str, thread: str) -> None:
        self._http = http
        self._agent = agent
        self._thread = thread
        self._me: Json = {}
        self.request_client = self

    async def sign_in(self) -> None:
        self._me = await self._call_once(METHODS["me.get"], {})
        names = [each["name"] for each in (await self._call("agents.list"))["items"]]
        if self._agent not in names:
            known = ", ".join(names) or "none"
            raise ConfigError(f"The gateway has no agent {self._agent} for you. Its agents are: {known}.")

    def can_settle(self, addressee: str | None) -> bool:
        return is_addressee(stored_caller({**self._me, "id": self._me["caller"]}), addressee)

    async def history(self, limit: int) -> list[Json]:
        page = await self._call("threads.history", agent=self._agent, thread=self._thread, limit=limit)
        return list(page["items"])

    async def runs(self, limit: int) -> list[RunState]:
        page = await self._call("runs.list", agent=self._agent, thread=self._thread, limit=limit)
        return [self._state(each) for each in page["items"]]

    async def start(self, run_id: str, text: str) -> None:
        await self._call("runs.start", agent=self._agent, thread=self._thread, id=run_id, input=text)

    async def state(self, run_id: str) -> RunState:
        return self._state(await self._call("runs.get", id=run_id))

    async def cancel(self, run_id: str) -> None:
        await self._call("runs.cancel", id=run_id, reason="Ctrl-C")

    async def resume(self, run_id: str) -> None:
        await self._call_once(METHODS["runs.resume"], {"id": run_id})

    async def requests(self, *, run_id: str, limit: int) -> list[Request]:
        page = await self._call("requests.list", run_id=run_id, limit=min(limit, MAX_PAGE))
        return [self._request(each) for each in page["items"]]

    async def approve(self, id: str, *, arguments: Mapping[str, Any] | None = None) -> None:
        await self._call("requests.approve", id=id, arguments=arguments)

    async def deny(self, id: str, reason: str) -> None:
        await self._call("requests.deny", id=id, reason=reason)

    async def answer(self, id: str, value: Any) -> None:
        await self._call("requests.answer", id=id, value=value)

    async def resolve(self, id: str, outcome: str, *, result: Any = None) -> None:
        await self._call("requests.resolve", id=id, outcome=outcome, result=result)

    async def stream(self, run_id: str, cursor: str | None) -> AsyncIterator[StreamEvent]:
        while True:
            try:
                async for each in self._events(run_id, cursor):
                    cursor = each["cursor"]
                    if kind := _KINDS.get(each["kind"]):
                        data = each["data"] if self.can_settle(None) else _WITHHELD | each["data"]
                        yield StreamEvent(each["cursor"], each["run_id"], kind, data, each.get("agent", ""))
                return
            except Unavailable:
                await asyncio.sleep(RETRY_PAUSE)
                await self.state(run_id)  # it waits for the gateway, or gives up

    async def _events(self, run_id: str, cursor: str | None) -> AsyncIterator[Json]:
        path = _path(STREAM, {"id": run_id})
        headers = {"last-event-id": cursor} if cursor else {}
        with self._network_errors():
            async with self._http.stream("GET", path, headers=headers) as response:
                if response.status_code != 200:
                    await response.aread()
                    _result(response)
                async for line in response.aiter_lines():
                    if line.startswith("data: "):
                        event = json.loads(line.removeprefix("data: "))
                        yield _raise(event["error"]) if "error" in event else event

    def _request(self, shown: Json) -> Request:
        return _REQUEST.validate_python(_with_metadata(shown) | {"tenant": self._me["tenant"]})

    def _state(self, shown: Json) -> RunState:
        """A run's state, without the requests that are for others. The chat waits while they decide."""
        mine = [self._request(each) for each in shown["requests"] if each["can_settle"]]
        return _STATE.validate_python(_with_metadata(shown) | {"requests": mine})

    async def _call(self, name: str, /, **params: Any) -> Json:
        """Call a method, and retry while the gateway is away.

        Use it only for those that are harmless to repeat.
        """
        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                return await self._call_once(METHODS[name], params)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(RETRY_PAUSE)

    async def _call_once(self, method: Method, params: Json) -> Json:
        rest = {name: value for name, value in params.items() if f"{{{name}}}" not in method.path}
        given: Json = {"content": long_numbers.written(rest)} if method.verb == "POST" else {"params": rest}
        with self._network_errors():
            return _result(await self._http.request(method.verb, _path(method, params), **given))

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise Unavailable(
                f"The gateway at {self._http.base_url} does not answer ({type(error).__name__}). "
                "Check the URL, and that `perdure serve` is running."
            ) from None


def _path(method: Method, params: Json) -> str:
    return method.path.format(
        **{name: quote(str(value), safe="") for name, value in params.items() if f"{{{name}}}" in method.path}
    )


def _result(response: httpx.Response) -> Json:
    with suppress(json.JSONDecodeError, UnicodeDecodeError):
        match response.json():
            case dict() as body if response.status_code == 200:
                return body
            case {"error": {"code": str(), "message": str()} as problem}:
                _raise(problem)
    if response.status_code in (502, 503, 504):
        raise Unavailable(f"The gateway is away: its proxy answered {response.status_code}. Try again.")
    raise ConfigError(f"{response.url} answered {response.status_code}, as no gateway would. Check the URL.")


def _raise(problem: Json) -> NoReturn:
    raise _ERRORS.get(problem["code"], PerdureError)(problem["message"])


def _with_metadata(shown: Json) -> Json:
    """The gateway gives null for metadata that this caller may not see."""
    return shown | {"metadata": shown.get("metadata") or {}}
