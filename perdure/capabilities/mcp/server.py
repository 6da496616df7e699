"""How to reach one MCP server, and which of those details are secret."""

import os
import re
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from perdure.agents.redaction import Redactor, redact_library_logs
from perdure.capabilities.mcp.failures import first_error, note_request, note_status
from perdure.capabilities.mcp.stderr import redacted_stderr
from perdure.capabilities.remotes import check_header, to_mask
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.secrets import is_secret_name, secrets_in, without_values

TCP_TIMEOUT = 10
"""Seconds for the server to accept a connection."""
MAX_EVENT = 32 * 2**20
"""In bytes. The SDK's own limit of 1 MiB is less than one screenshot."""
TOKENS_MASKED = 8
"""A reply may quote the access token of its request, which may have been renewed since."""

_LOGGERS = ("httpx2", "mcp.client.streamable_http", "mcp.client.sse", "mcp.client.stdio")
"""The loggers that quote the server's URL, or what the server said."""

_LAUNCHER = re.compile(r"(python[\d.]*|py|node|deno|bunx?|npx|uvx?|pipx|ruby|(ba)?sh)(\.exe|\.cmd)?")
_LAUNCHER_WORDS = ("run", "-m", "-u", "-y", "--yes")


@dataclass(frozen=True, repr=False)
class Server:
    command: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None
    url: str
    headers: Mapping[str, str]
    sse: bool
    auth: Any = None
    """One of the SDK's OAuth objects. Each has a `Server` of its own."""
    _tokens: deque[str] = field(init=False, default_factory=lambda: deque(maxlen=TOKENS_MASKED))

    @property
    def name(self) -> str:
        """Its host, its program, or the script that an interpreter runs.

        Arguments, and a URL's path and query, may hold secrets. So the search for a script stops at an
        unknown option or a URL.
        """
        if self.url:
            return urlsplit(self.url).netloc.rpartition("@")[2]
        name = os.path.basename(self.command[0])
        for word in (each for each in self.command[1:] if each not in _LAUNCHER_WORDS):
            if not _LAUNCHER.fullmatch(name) or word.startswith("-") or "://" in word:
                break
            name = os.path.basename(word) or name
        return name

    @asynccontextmanager
    async def client(self, **options: Any) -> AsyncIterator[Any]:
        """An open client of the SDK's, made with these options."""
        import mcp

        redact_library_logs(*_LOGGERS)
        # Some servers take their secret in the URL's path, or after an option such as --token.
        given = [("secret", self.url), *self._arguments(), *self.env.items(), *self.headers.items()]
        with Redactor(given).in_use():
            async with (
                self._transport() as transport,
                # A call that has taken effect must not be reported as failed for the shape of its result.
                mcp.Client(transport, cache=None, validate_tool_results=False, **options) as client,
            ):
                yield client

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if self.command:
            program = StdioServerParameters(
                command=self.command[0], args=list(self.command[1:]), env=dict(self.env), cwd=self.cwd
            )
            async with redacted_stderr() as stderr:
                yield stdio_client(program, stderr)
        elif self.sse:
            yield sse_client(self.url, httpx_client_factory=self._http, max_sse_event_size=MAX_EVENT)
        else:
            async with self._http() as http:
                yield streamable_http_client(
                    self.url, http_client=http, max_sse_event_size=MAX_EVENT, keep_open_on_network_error=True
                )

    def _http(self, *_: Any, **__: Any) -> Any:
        import httpx2

        return httpx2.AsyncClient(
            headers=dict(self.headers),
            auth=self.auth,
            timeout=httpx2.Timeout(None, connect=TCP_TIMEOUT),
            event_hooks={"request": [note_request, self._note_token], "response": [note_status]},
        )

    async def _note_token(self, request: Any) -> None:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.auth and token not in self._tokens:
            self._tokens.append(token)

    def _arguments(self) -> list[tuple[str, str]]:
        """Each word of the command after the first, with the option that it follows, if any."""
        return [(before if before.startswith("-") else "", word) for before, word in pairwise(self.command)]

    def masked(self, text: str, *, every: bool = False) -> str:
        """The text without tokens, or the values of secret-named headers and variables, or of `every` one."""
        given = [*self.env.items(), *self.headers.items()]
        values = [value for name, value in given if every or is_secret_name(name)]
        values += self._tokens
        if every:
            values += [self.url, *secrets_in("url", self.url)]
            values += [secret for option, word in self._arguments() for secret in secrets_in(option, word)]
        return without_values(text, to_mask(values), "[secret]")

    def explain(self, error: BaseException) -> str:
        error = first_error(error)
        return self.masked(f"{type(error).__name__}: {error}".removesuffix(": "), every=True)


def checked_server(command: Any, env: Any, cwd: Any, url: Any, headers: Any, sse: bool) -> Server:
    """Check the options that say where a server is. No message quotes a value, as any may be a secret."""
    if bool(command) == bool(url):
        raise ConfigError('MCP needs either command=["program", "argument"] or url="https://...".')
    if (url and (env or cwd)) or (command and (headers or sse)):
        raise ConfigError("MCP takes env= and cwd= with command=, and headers= and sse= with url=.")
    if command and not isinstance(command, list | tuple):
        raise ConfigError(
            'MCP takes command= as a list, such as ["program", "argument"], or else url=. '
            "For a JSON file of servers, use MCP.from_file."
        )
    if url and not (isinstance(url, str) and re.match(r"https?://[^/\s]", url)):
        raise ConfigError("The url= of an MCP server must begin with http:// or https://.")
    for name, value in {**(env or {}), **(headers or {})}.items():
        if not isinstance(value, str):
            raise ConfigError(f"MCP has a {type(value).__name__} as the value of {name}. Give a string.")
        if headers:
            check_header(name, value)
    words = [str(word) for word in command or ()]
    return Server(words, dict(env or {}), cwd and os.fspath(cwd), url or "", dict(headers or {}), sse)
