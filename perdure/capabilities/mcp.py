"""`MCP`: the tools of a Model Context Protocol server."""

import asyncio
import importlib.util
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from perdure.agents.extensions import listed
from perdure.agents.signature import checked_identifier
from perdure.capabilities.mcp_connection import Connection, Server
from perdure.capabilities.mcp_tool import MCPTool
from perdure.kernel.agent.extensions import Augment, Health
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import Duration, choice, seconds
from perdure.kernel.tools.tool import Approval, Effect, ToolRules

_LAUNCHER = re.compile(r"(python[\d.]*|py|node|deno|bunx?|npx|uvx?|pipx|ruby|(ba)?sh)(\.exe|\.cmd)?")
_LAUNCHER_WORDS = ("run", "-m", "-u", "-y", "--yes")

logger = logging.getLogger("perdure")


class MCP(Augment):
    """Give a `command` to start, or a `url`. Options name tools as the server does.

    Args:
        env: Variables for the command, which inherits little more than PATH and HOME.
        headers: Sent with each request to the URL.
        allow: The only tools to take.
        prefix: Put before each tool's name, to keep two servers apart.
        effects: "read" or "idempotent" for each tool that is safe to repeat. The rest are "once".
        trust_hints: Take the server's word on which tools are read-only or idempotent.
        approval: True or an `Approval` for every tool, or the names of those that need one.
        trust: The least trust that may call them.
        timeout: The longest that one call may take.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow: Iterable[str] | None = None,
        prefix: str = "",
        effects: Mapping[str, Effect | str] | None = None,
        trust_hints: bool = False,
        approval: bool | Approval | Iterable[str] = False,
        trust: Trust | str = Trust.USER,
        timeout: Duration = 120,
    ) -> None:
        server = _checked_server(command, env, cwd, url, headers)
        self._server = server
        # Arguments, and a URL's path and query, may hold secrets.
        where = _program(server.command) if command else urlsplit(server.url).netloc.rpartition("@")[2]
        self._label = f"MCP {prefix.strip('_-') or where}"
        self._prefix = prefix and checked_identifier(prefix, "An MCP prefix")
        self._allow = None if allow is None else listed(allow, "MCP", "allow")
        self._effects = {
            name: choice(Effect, effect, f"The effect of {name}", ConfigError)
            for name, effect in (effects or {}).items()
        }
        if Effect.TRANSACTION in self._effects.values():
            raise ConfigError('An MCP tool cannot be a "transaction". Give "read", "idempotent" or "once".')
        self._need_approval = (
            None if isinstance(approval, bool | Approval) else listed(approval, "MCP", "approval")
        )
        self._approval = approval if isinstance(approval, Approval) else Approval() if approval else None
        self._trust = choice(Trust, trust, "MCP(trust=)", ConfigError)
        self._trust_hints = trust_hints
        self._timeout = seconds(timeout, "MCP(timeout=)", ConfigError)
        self._connections: dict[asyncio.AbstractEventLoop, Connection] = {}

    @property
    def name(self) -> str:
        return self._label

    async def start(self) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError("It needs the package mcp. Install Perdure with its [mcp] extra.")
        connection = self._connections.setdefault(
            asyncio.get_running_loop(), Connection(self._server, self._label)
        )
        connection.users += 1
        try:
            self.tools = self._chosen({each.name: each for each in await connection.list_tools()})
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        connection = self._connection()
        connection.users -= 1
        if not connection.users:
            await self._connections.pop(asyncio.get_running_loop()).close()

    async def health(self) -> Health:
        try:
            async with self._connection().connected():
                return Health(True, f"{len(self.tools)} tools")
        except NotExecuted as error:
            return Health(False, str(error))

    def _connection(self) -> Connection:
        if connection := self._connections.get(asyncio.get_running_loop()):
            return connection
        raise NotExecuted(f"{self._label} is not started. Give it to an agent or a workflow as an augment.")

    def _chosen(self, offered: Mapping[str, Any]) -> list[MCPTool]:
        named = [*(self._allow or ()), *self._effects, *(self._need_approval or ())]
        if unknown := [name for name in named if name not in offered]:
            raise ConfigError(f"It has no tool {unknown[0]!r}. Choose from {list(offered)}.")
        tools = []
        for name in offered if self._allow is None else dict.fromkeys(self._allow):
            rules = ToolRules(effect=self._effect(offered[name]), trust=self._trust)
            asks = self._approval if self._need_approval is None or name in self._need_approval else None
            try:
                tools.append(
                    MCPTool(
                        offered[name],
                        self._prefix,
                        rules,
                        asks,
                        self._timeout,
                        self._server,
                        self._connection,
                    )
                )
            except Exception as error:
                why = self._server.explain(error)[:200]
                logger.warning(
                    "%s: the tool %r is left out, as its schema is unusable: %r", self.name, name, why
                )
        return tools

    def _effect(self, tool: Any) -> Effect:
        hints = tool.annotations if self._trust_hints else None
        if tool.name in self._effects or not hints:
            return self._effects.get(tool.name, Effect.ONCE)
        if hints.read_only_hint:
            return Effect.READ
        return Effect.IDEMPOTENT if hints.idempotent_hint else Effect.ONCE


def _program(command: Sequence[str]) -> str:
    """A name for a server: its program, or the script that an interpreter runs.

    The search stops at an unknown option or a URL, as the next word could be a secret.
    """
    name = os.path.basename(command[0])
    for word in (each for each in command[1:] if each not in _LAUNCHER_WORDS):
        if not _LAUNCHER.fullmatch(name) or word.startswith("-") or "://" in word:
            break
        name = os.path.basename(word) or name
    return name


def _checked_server(command: Any, env: Any, cwd: Any, url: Any, headers: Any) -> Server:
    """Check the options that say where a server is. No message quotes a value, as any may be a secret."""
    if bool(command) == bool(url):
        raise ConfigError('MCP needs either command=["program", "argument"] or url="https://...".')
    if (url and (env or cwd)) or (command and headers):
        raise ConfigError("MCP takes env= and cwd= with command=, and headers= with url=.")
    if command and not isinstance(command, list | tuple):
        raise ConfigError('MCP takes command= as a list, such as ["program", "argument"], or else url=.')
    if url and not (isinstance(url, str) and re.match(r"https?://[^/\s]", url)):
        raise ConfigError("The url= of an MCP server must begin with http:// or https://.")
    for name, value in {**(env or {}), **(headers or {})}.items():
        if not isinstance(value, str):
            raise ConfigError(f"MCP has a {type(value).__name__} as the value of {name}. Give a string.")
        if headers and not (value.isascii() and value.isprintable() and value == value.strip()):
            raise ConfigError(f"The header {name} must be one line of ASCII, with no space at either end.")
    words = [str(word) for word in command or ()]
    return Server(words, dict(env or {}), cwd and os.fspath(cwd), url or "", dict(headers or {}))
