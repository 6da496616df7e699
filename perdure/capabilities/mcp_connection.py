"""The connection to one MCP server, and what its failures say about a call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from perdure.agents.redaction import Redactor, redact_library_logs
from perdure.capabilities.mcp_failures import call_failure, http_statuses, note_status, with_status
from perdure.capabilities.mcp_stderr import redacted_stderr
from perdure.kernel.core.errors import ConfigError, NotExecuted, OutcomeUnknown
from perdure.kernel.core.secrets import SHORTEST, is_secret_name, secrets_in, without_values

CONNECT_TIMEOUT = 60
"""Seconds. A launcher such as npx may download the server before it starts."""
PROBE_TIMEOUT = 10
"""Seconds for a server that is already running to show that it is alive."""
MAX_PAGES = 1000
"""Of the list of tools. This ends a server whose cursor never does."""
MAX_EVENT = 32 * 2**20
"""In bytes. The SDK's own limit of 1 MiB is less than one screenshot."""

_LOGGERS = ("httpx2", "mcp.client.streamable_http", "mcp.client.stdio")
"""The loggers that quote the server's URL, or what the server said."""


@dataclass(frozen=True, repr=False)
class Server:
    """How to reach an MCP server, and which of those details are secret."""

    command: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None
    url: str
    headers: Mapping[str, str]

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        redact_library_logs(*_LOGGERS)
        # Some servers take their secret in the URL's path, or after an option such as --token.
        given = [("secret", self.url), *self._arguments(), *self.env.items(), *self.headers.items()]
        with Redactor(given).in_use():
            async with self._opened() as client:
                yield client

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[Any]:
        import httpx2
        import mcp
        from mcp.client.stdio import stdio_client
        from mcp.client.streamable_http import streamable_http_client

        # A call that has taken effect must not be reported as failed for the shape of its result.
        options: dict[str, Any] = {"cache": None, "validate_tool_results": False}
        if self.command:
            program = mcp.StdioServerParameters(
                command=self.command[0], args=list(self.command[1:]), env=dict(self.env), cwd=self.cwd
            )
            async with (
                redacted_stderr() as stderr,
                mcp.Client(stdio_client(program, stderr), **options) as client,
            ):
                yield client
            return
        timeout = httpx2.Timeout(None, connect=PROBE_TIMEOUT)
        hooks = {"response": [note_status]}
        async with httpx2.AsyncClient(headers=dict(self.headers), timeout=timeout, event_hooks=hooks) as http:
            transport = streamable_http_client(
                self.url, http_client=http, max_sse_event_size=MAX_EVENT, keep_open_on_network_error=True
            )
            async with mcp.Client(transport, **options) as client:
                yield client

    def _arguments(self) -> list[tuple[str, str]]:
        """Each word of the command after the first, with the option that it follows, if any."""
        return [(before if before.startswith("-") else "", word) for before, word in pairwise(self.command)]

    def masked(self, text: str, *, every: bool = False) -> str:
        """The text without the values of secret-named headers and variables, or with `every` of them all."""
        given = [*self.env.items(), *self.headers.items()]
        values = [value for name, value in given if every or is_secret_name(name)]
        values += [value.rpartition(" ")[2] for value in values]  # the token of "Bearer token"
        if every:
            values += [self.url, *secrets_in("url", self.url)]
            values += [secret for option, word in self._arguments() for secret in secrets_in(option, word)]
        return without_values(text, {value for value in values if len(value) >= SHORTEST}, "[secret]")

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return self.masked(f"{type(error).__name__}: {error}".removesuffix(": "), every=True)


class Connection:
    """The connection to one server from one event loop, which is opened again when it is lost.

    One task opens and closes each connection, as the SDK requires.
    """

    def __init__(self, server: Server, label: str) -> None:
        self._server = server
        self._label = label
        self._lock = asyncio.Lock()
        self._closing = asyncio.Event()
        self._owner: asyncio.Task[None] | None = None
        self._client: Any = None
        self._calls = 0
        self.users = 0

    async def _hold_open(self, opened: asyncio.Future[Any], closing: asyncio.Event) -> None:
        try:
            async with self._server.client() as client:
                opened.set_result(client)
                await closing.wait()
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
        opened = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        with http_statuses() as statuses:
            self._owner = asyncio.create_task(self._hold_open(opened, self._closing))
            await asyncio.wait([opened], timeout=CONNECT_TIMEOUT)
        outcome = opened.result() if opened.done() else TimeoutError(f"no answer in {CONNECT_TIMEOUT} s")
        if isinstance(outcome, Exception):
            await self.close()
            raise NotExecuted(
                f"{self._label} cannot be reached ({with_status(self._server.explain(outcome), statuses)}). "
                "Check that it runs, and its address and credentials."
            )
        self._client = outcome

    async def _is_alive(self) -> bool:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                await self._client.list_tools()
        except Exception:
            return False
        return True

    @asynccontextmanager
    async def connected(self, lost: Any = None) -> AsyncIterator[Any]:
        """A working client, which is never the one given as `lost`.

        An idle connection is tried first, or a server that died long ago would put a call in doubt.
        """
        async with self._lock:
            if not self._client or self._client is lost or not (self._calls or await self._is_alive()):
                await self._reopen()
            self._calls += 1
        try:
            yield self._client
        finally:
            self._calls -= 1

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
                    why = with_status(self._server.explain(error), statuses)
                    raise ConfigError(f"It did not list its tools. {why}") from None
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools
        raise ConfigError(f"Its list of tools has more than {MAX_PAGES} pages. Mend the server's paging.")

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        timeout: float,
        repeatable: bool,
        on_progress: Callable[..., Awaitable[None]] | None,
    ) -> Any:
        """Call a tool.

        The call is sent twice only if the first was refused unexecuted, or is `repeatable`.
        """
        from mcp.shared import exceptions as sdk

        lost = None
        for last in (False, True):
            async with self.connected(lost) as client:
                with http_statuses("tools/call") as statuses:
                    try:
                        async with asyncio.timeout(timeout):
                            return await client.call_tool(
                                name, dict(arguments), progress_callback=on_progress
                            )
                    except Exception as error:
                        problem = error
                        why = self._server.explain(error)
            if isinstance(problem, TimeoutError):
                raise TimeoutError(f"{self._label} gave no answer in {timeout:g} s")
            if isinstance(problem, sdk.SessionNotFoundError):
                lost = client
                continue
            failure = call_failure(self._label, problem, statuses, why)
            if last or not (repeatable and isinstance(failure, OutcomeUnknown)):
                raise failure
        raise NotExecuted(f"{self._label} refused the call: {why}")
