"""`MCP`: the tools of a Model Context Protocol server."""

import asyncio
import importlib.util
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from perdure.agents.extensions import listed
from perdure.agents.signature import checked_identifier, portable
from perdure.capabilities.mcp.client import ServerClient
from perdure.capabilities.mcp.config_file import ServersFile
from perdure.capabilities.mcp.oauth import checked_oauth
from perdure.capabilities.mcp.server import checked_server
from perdure.capabilities.mcp.tool import MCPTool, SignInTool, Started
from perdure.capabilities.mcp.tool_list import ToolList
from perdure.kernel.agent.extensions import Augment, Health
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.core.host import Host
from perdure.kernel.core.identity import Trust
from perdure.kernel.core.options import Duration, choice, seconds
from perdure.kernel.runtime.register import Register
from perdure.kernel.tools.tool import Approval, Effect, ToolRules, ToolSpec

logger = logging.getLogger("perdure")


class MCP(Augment):
    """Give a `command` to start, or a `url`. Options name tools as the server does.

    Args:
        env: Variables for the command, which inherits little more than PATH and HOME.
        headers: Sent with each request to the URL.
        sse: The URL speaks the old transport, HTTP with SSE.
        oauth: True has each caller sign in. A dict can give a registered client's "issuer", "client_id" and
            "client_secret", and "scopes". With "grant": "client_credentials", nobody signs in.
        allow: The only tools to take.
        exclude: Tools to leave out.
        prefix: Put before each tool's name, to keep two servers apart.
        effects: "read" or "idempotent" for each tool that is safe to repeat. The rest are "once".
        trust_hints: Take the server's word on which tools are read-only or idempotent.
        approval: True or an `Approval` for every tool, or the names of those that need one.
        trust: The least trust that may call them.
        questions: Whether the server may ask the run's caller questions.
        timeout: The longest that the server may take to answer a call, with a result, a task or a question.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        sse: bool = False,
        oauth: bool | Mapping[str, Any] = False,
        allow: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        prefix: str = "",
        effects: Mapping[str, Effect | str] | None = None,
        trust_hints: bool = False,
        approval: bool | Approval | Iterable[str] = False,
        trust: Trust | str = Trust.USER,
        questions: bool = True,
        timeout: Duration = 120,
    ) -> None:
        self._server = checked_server(command, env, cwd, url, headers, sse)
        self._oauth = checked_oauth(oauth, self._server.url, self._server.headers)
        self._label = f"MCP {prefix.strip('_-') or self._server.name}"
        self._prefix = prefix and checked_identifier(prefix, "An MCP prefix")
        self._allow = None if allow is None else listed(allow, "MCP", "allow")
        self._exclude = listed(exclude, "MCP", "exclude")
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
        self._questions = questions
        self._timeout = seconds(timeout, "MCP(timeout=)", ConfigError)
        self._by_loop: dict[asyncio.AbstractEventLoop, Started] = {}
        self._offered: Sequence[Any] | None = None
        """The server's last list, if there has been one."""
        self._first_names: set[str] = set()
        """The tools that it had when the worker started."""
        self._sign_in: list[MCPTool] = []

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *names: str, **options: Any) -> list[Self]:
        """The servers in an `mcpServers` file, such as `.mcp.json`: those named, or all that are enabled.

        Each has its name and "_" as its prefix. `options` are those of `MCP`, and replace the file's.
        """
        file = ServersFile(path)
        servers = []
        for name in names or file.enabled():
            given = {**file.options(name), **options}
            try:
                servers.append(cls(**given))
            except ConfigError as error:
                raise ConfigError(f"The server {name} in {file.path} cannot work. {error}") from None
        return servers

    @property
    def name(self) -> str:
        """What errors and `rt.health()` call the server."""
        return self._label

    # Its life.

    async def start(self) -> None:
        """Connect to the server and list its tools. Raises `ConfigError` without the `mcp` extra."""
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError("It needs the package mcp. Install Perdure with its [mcp] extra.")
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            client = ServerClient(self._server, self._label, self._oauth, self._questions)
            self._by_loop[loop] = Started(client, ToolList(client, self._on_list))
        started = self._by_loop[loop]
        started.users += 1
        try:
            offered = await started.tool_list.start()
            if offered is not None:
                self._take_first(offered)
            elif started.users == 1:
                self._offered = None
                self._sign_in = [self._sign_in_tool()]
                self.tools = self._sign_in
        except BaseException as error:
            await self.stop()
            if not isinstance(error, NotExecuted):
                raise
            wants_oauth = started.client.shared.is_unauthorized and not self._oauth
            advice = " If people sign in to it, give oauth=True." if wants_oauth else ""
            raise ConfigError(f"{error}{advice}") from None

    async def prepare(self, host: Host) -> None:
        """For a server that lists its tools only after a sign-in, load the stored list."""
        tool_list = self._started().tool_list
        if not tool_list.needs_sign_in:
            return
        if await tool_list.load(await host.store(Register)):
            self._take_first(self._offered or ())
        else:
            tool = self._sign_in[0].spec.name
            logger.warning("%s shows its tools only after a sign-in. Have an agent call %s.", self.name, tool)

    async def stop(self) -> None:
        """Close the connection, once no other runtime on this event loop uses it."""
        started = self._started()
        started.users -= 1
        if not started.users:
            del self._by_loop[asyncio.get_running_loop()]
            await started.tool_list.stop()
            await started.client.close()

    async def health(self) -> Health:
        """Whether the server can be reached, and how many tools it offers."""
        try:
            started = self._started()
            if started.tool_list.needs_sign_in:
                return Health(True, f"{len(self.tools) - 1} tools, which need a sign-in")
            async with started.client.shared.connected():
                return Health(True, f"{len(self.tools)} tools")
        except NotExecuted as error:
            return Health(False, str(error))

    def _started(self) -> Started:
        if started := self._by_loop.get(asyncio.get_running_loop()):
            return started
        raise NotExecuted(f"{self._label} is not started. Give it to an agent or a workflow as an augment.")

    # Its tools.

    def _take_first(self, offered: Sequence[Any]) -> None:
        """Take the list with which a worker starts. Only now is a mistake in the options an error."""
        self._check_names(offered)
        self._first_names = {each.name for each in offered}
        self._take(offered)

    def _check_names(self, offered: Sequence[Any]) -> None:
        names = [each.name for each in offered]
        named = [*(self._allow or ()), *self._effects, *(self._need_approval or ())]
        if unknown := [name for name in named if name not in names]:
            raise ConfigError(f"It has no tool {unknown[0]!r}. Choose from {names}.")

    def _on_list(self, offered: Sequence[Any]) -> None:
        if self._offered is None:
            self._check_names(offered)  # or a misspelt approval would guard nothing
        if offered != self._offered:  # new tools would empty the provider's cache of the prompt
            self._take(offered)

    def _take(self, offered: Sequence[Any]) -> None:
        by_name = {each.name: each for each in offered if each.name not in self._exclude}
        tools = []
        for name in by_name if self._allow is None else dict.fromkeys(self._allow):
            try:
                tools += [self._tool(by_name[name])] if name in by_name else []
            except Exception as error:
                why = self._server.explain(error)[:200]
                logger.warning(
                    "%s: the tool %r is left out, as its schema is unusable: %r", self.name, name, why
                )
        self._offered = offered
        taken = {each.spec.name for each in self._sign_in}
        self.tools = [*(each for each in tools if each.spec.name not in taken), *self._sign_in]

    def _tool(self, offered: Any) -> MCPTool:
        name = offered.name
        spec = ToolSpec(portable(self._prefix + name), offered.description or "", offered.input_schema)
        rules = ToolRules(effect=self._effect(offered), trust=self._trust)
        asks = self._approval if self._need_approval is None or name in self._need_approval else None
        tool = MCPTool(name, spec, rules, asks, self._timeout, self._started)
        tool.is_late = name not in self._first_names
        return tool

    def _sign_in_tool(self) -> MCPTool:
        about = (
            f"Has the person sign in to {self._label}. Call it if you need that server and lack its tools."
        )
        spec = ToolSpec(portable(f"{self._prefix}sign_in"), about, {"type": "object", "properties": {}})
        rules = ToolRules(effect=Effect.READ, trust=self._trust)
        return SignInTool("sign_in", spec, rules, None, self._timeout, self._started)

    def _effect(self, tool: Any) -> Effect:
        hints = tool.annotations if self._trust_hints else None
        if tool.name in self._effects or not hints:
            return self._effects.get(tool.name, Effect.ONCE)
        if hints.read_only_hint:
            return Effect.READ
        return Effect.IDEMPOTENT if hints.idempotent_hint else Effect.ONCE
