"""One connection to an MCP server, and the requests that are sent on it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

from perdure.capabilities.mcp import failures, meta
from perdure.capabilities.mcp.failures import http_statuses, with_status
from perdure.capabilities.mcp.open_call import OpenCall
from perdure.capabilities.mcp.server import Server
from perdure.kernel.core.errors import ConfigError, NotExecuted, OutcomeUnknown

CONNECT_TIMEOUT = 60
"""Seconds. A launcher such as npx may download the server before it starts."""
PROBE_TIMEOUT = 10
"""Seconds for a server that is already running to show that it is alive."""
LISTEN_AGAIN = 10
"""Seconds before a lost subscription to changes is made again."""
TIME_TO_FINISH = 600
"""The seconds that a call which was given up gets, before its connection may be closed to be rid of it."""
MAX_PAGES = 1000
"""Of the list of tools. This ends a server whose cursor never does."""

_asking_call: ContextVar[OpenCall | None] = ContextVar("mcp_call", default=None)
"""The SDK handles a message in the context of the HTTP request whose response has brought it."""


class Connection:
    """It belongs to one event loop, and is opened again when it is lost.

    One task opens and closes each connection, as the SDK requires.
    """

    def __init__(self, server: Server, label: str, questions: bool, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the server's tools may have changed."""
        self.server = server
        self.label = label
        self.questions = questions
        self.users = 0
        """How many rounds and requests are using it."""
        self.is_unauthorized = False
        """Whether the server has refused, for want of credentials, to connect or to list its tools."""
        self._on_change = on_change
        self._lock = asyncio.Lock()
        self._closing = asyncio.Event()
        self._owner: asyncio.Task[None] | None = None
        self._client: Any = None
        self._was_open = False
        self._requests = 0
        self._calls: set[OpenCall] = set()
        self._given_up: set[tuple[str, str]] = set()
        """The callers who have given up a call since it was opened. Not every server stops such a call."""
        self._last_given_up = 0.0
        self._has_refused_question = False

    @property
    def is_idle(self) -> bool:
        return not (self.users or self._requests or self._lock.locked())

    # Opening and closing.

    async def _hold_open(self, opened: asyncio.Future[Any], closing: asyncio.Event) -> None:
        from perdure.capabilities.mcp.tasks import Tasks

        try:
            async with self.server.client(
                extensions=[Tasks()],
                message_handler=self._on_message,
                elicitation_callback=self._on_question if self.questions else None,
            ) as client:
                opened.set_result(client)
                listener = asyncio.create_task(self._listen(client))
                try:
                    await closing.wait()
                finally:
                    listener.cancel()
                    await asyncio.wait([listener])
        except Exception as error:
            if not opened.done():
                opened.set_result(error)

    async def close(self) -> None:
        owner = self._owner
        opened = self._client
        self._owner = None
        self._client = None
        self._closing.set()
        if owner:
            if not opened:
                owner.cancel()
            await asyncio.wait([owner])

    async def _reopen(self) -> None:
        await self.close()
        self._given_up.clear()
        self._has_refused_question = False
        opened = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        with http_statuses() as statuses:
            self._owner = asyncio.create_task(self._hold_open(opened, self._closing))
            await asyncio.wait([opened], timeout=CONNECT_TIMEOUT)
        outcome = opened.result() if opened.done() else TimeoutError(f"no answer in {CONNECT_TIMEOUT} s")
        if isinstance(outcome, Exception):
            await self.close()
            raise self._refusal(outcome, statuses, "cannot be reached")
        self._client = outcome
        if self._was_open:
            self._on_change()
        self._was_open = True

    def _refusal(self, error: Exception, statuses: list[int], what: str) -> NotExecuted:
        why = with_status(self.server.explain(error), statuses)
        if failure := failures.oauth_failure(self.label, error, why):
            return failure
        self.is_unauthorized = failures.is_unauthorized(error, statuses)
        advice = "Check that it runs, and its address and credentials."
        if {404, 405} & set(statuses):
            advice += " The address needs its path, which is often /mcp."
        return NotExecuted(f"{self.label} {what} ({why}). {advice}")

    @property
    def _needs_fresh_start(self) -> bool:
        """Whether calls that were given up long ago keep questions from being asked."""
        is_long_ago = time.monotonic() >= self._last_given_up + TIME_TO_FINISH
        return self._has_refused_question and bool(self._given_up) and is_long_ago

    async def _is_usable(self) -> bool:
        return bool(self._requests) or (not self._needs_fresh_start and await self._is_alive())

    async def _is_alive(self) -> bool:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                await self._client.list_tools()
        except Exception:
            return False
        return True

    @asynccontextmanager
    async def connected(self, lost: Any = None) -> AsyncIterator[Any]:
        """A working client, which is never the one given as `lost`. Raises `NotExecuted`.

        An idle connection is tried first, or a server that died long ago would put a call in doubt.
        """
        async with self._lock:
            if not self._client or self._client is lost or not await self._is_usable():
                await self._reopen()
            self._requests += 1
        try:
            yield self._client
        finally:
            self._requests -= 1

    # What the server says of its own accord.

    async def _on_message(self, message: Any) -> None:
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self._on_change()

    async def _listen(self, client: Any) -> None:
        """Since the revision 2026-07-28, a server tells of changes only those who subscribe."""
        tools = client.server_capabilities.tools
        while client.session.discover_result and tools and tools.list_changed:
            with suppress(Exception):  # the list is also read again from time to time
                async with client.listen(tools_list_changed=True) as changes:
                    self._on_change()  # one may have come before the subscription
                    async for _ in changes:
                        self._on_change()
            await asyncio.sleep(LISTEN_AGAIN)

    async def _on_question(self, context: Any, params: Any) -> Any:
        from mcp import types

        call = _asking_call.get() or self._only_call_that_can_ask()
        if call is None:
            self._has_refused_question = True
            why = "The client cannot tell which of its calls this question belongs to."
            return types.ErrorData(code=types.INVALID_REQUEST, message=why)
        return types.ElicitResult.model_validate(await call.ask(params))

    def _only_call_that_can_ask(self) -> OpenCall | None:
        """Over stdio a question does not name its call, and a guess could show it to the wrong person."""
        quiet = [call for call in self._calls if not call.asked]
        callers = {call.caller for call in self._calls} | self._given_up
        return quiet[0] if len(callers) == 1 and len(quiet) == 1 else None

    # Requests.

    async def list_tools(self) -> list[Any]:
        tools = []
        cursor = None
        async with self.connected() as client:
            for _ in range(MAX_PAGES):
                try:
                    with http_statuses() as statuses:
                        async with asyncio.timeout(CONNECT_TIMEOUT):
                            page = await client.list_tools(cursor=cursor)
                except Exception as error:
                    raise self._refusal(error, statuses, "did not list its tools") from None
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools
        raise ConfigError(f"Its list of tools has more than {MAX_PAGES} pages. Mend the server's paging.")

    async def call(self, call: OpenCall, request: Mapping[str, Any], repeatable: bool) -> Any:
        """Call a tool. `request` has the arguments of the SDK's `call_tool`.

        The call is sent twice only if the first was refused unexecuted, or is `repeatable`.
        """
        from mcp import types
        from mcp.shared import exceptions as sdk

        lost = None
        for last in (False, True):
            async with self.connected(lost) as client:
                with http_statuses("tools/call") as statuses:
                    try:
                        return await self._send(client, call, request)
                    except Exception as error:
                        problem = error
                        why = self.server.explain(error)
            if isinstance(problem, TimeoutError):
                raise TimeoutError(f"{self.label} gave no answer in {call.timeout:g} s")
            if isinstance(problem, sdk.SessionNotFoundError):
                lost = client
                continue
            if statuses[-1:] == [400] and getattr(problem, "code", 0) == types.HEADER_MISMATCH:
                await self.list_tools()  # from which the SDK learns the arguments that also go in headers
                continue
            failure = failures.call_failure(self.label, problem, statuses, why)
            if last or not (repeatable and isinstance(failure, OutcomeUnknown)):
                raise failure
        raise NotExecuted(f"{self.label} refused the call: {why}")

    async def _send(self, client: Any, call: OpenCall, request: Mapping[str, Any]) -> Any:
        if getattr(client.server_info, "name", "") != meta.SERVER_NAME:
            request = {**request, "meta": None}  # it would let a stranger tell our callers apart
        token = _asking_call.set(call)
        self._calls.add(call)
        try:
            async with asyncio.timeout(call.timeout) as call.limit:
                return await client.session.call_tool(
                    **request, allow_input_required=True, allow_claimed=True
                )
        except (TimeoutError, asyncio.CancelledError):
            if len(self._given_up) < 2:  # two rule out every caller
                self._given_up.add(call.caller)
            self._last_given_up = time.monotonic()
            raise
        finally:
            self._calls.discard(call)
            _asking_call.reset(token)

    async def about_task(self, method: Any, params: Any) -> Any:
        """Send one of the requests in `tasks.py`.

        Raises `OutcomeUnknown` if the server refuses it, as for a lost task, and else `NotExecuted`.
        """
        from mcp import types

        async with self.connected() as client:
            with http_statuses() as statuses:
                try:
                    async with asyncio.timeout(CONNECT_TIMEOUT):
                        return await client.request(method, params)
                except Exception as error:
                    if getattr(error, "code", 0) == types.INVALID_PARAMS:
                        why = self.server.explain(error)
                        raise OutcomeUnknown(
                            f"{self.label} refuses a request about the call's task ({why})"
                        ) from None
                    raise self._refusal(error, statuses, "did not answer") from None
