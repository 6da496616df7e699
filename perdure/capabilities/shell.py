"""`Shell`: commands in a sandbox."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from perdure.agents.extensions import listed
from perdure.agents.tool import ApprovalRule, FunctionTool
from perdure.capabilities.folders import FolderSource, PathLike, Workspace
from perdure.capabilities.private_files import PrivateFiles, checked_exposed
from perdure.capabilities.shell_guard import Guard
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.core.errors import ConfigError, InvalidInput, NotExecuted
from perdure.kernel.core.host import Host
from perdure.kernel.core.identity import RunMeta, Trust
from perdure.kernel.core.options import Duration, seconds, whole
from perdure.kernel.tools.sandbox import Confinement, NoSandbox, RuntimeFiles, Sandbox
from perdure.kernel.tools.tool import ToolContext
from perdure.text import storable

MAX_COMMAND = 100_000
"""In bytes. Linux takes no argument over 128 KiB."""
MAX_NAMED = 10
"""The most renamed paths that a command's result names."""

_OPT_OUT = "To run commands with all of this process's access instead, give Shell sandbox=False."
_PROBE = Confinement(writable=True, readable=(), env={}, seconds=30, memory=2**30, processes=8, output=1000)


async def check_sandbox(sandbox: Sandbox, within: Confinement = _PROBE) -> None:
    """Try an empty command, since a sandbox can be installed and still be denied its namespaces."""
    with TemporaryDirectory() as folder:
        tried = await sandbox.run("true", os.path.realpath(folder), within)
    if tried.code:
        raise ConfigError(
            f"The sandbox does not work here: {tried.stopped or tried.output.strip()}. "
            "Bubblewrap must have --bind-fd, as from 0.10 on, and be allowed to make user namespaces."
        )


class Shell(Augment):
    """Lets an agent run commands in `root`, with no network and nothing else of the host's but its programs.

    Args:
        writable: With False, commands cannot change the root either.
        readable: More folders that commands may read, such as a toolchain.
        env: Variables for commands. The worker's own are never passed on.
        memory: The bytes that a command's processes may use together.
        output: The bytes of output that are kept, from its start and its end.
        sandbox: A `Sandbox` in place of bubblewrap, or False for none at all.
        shared: With True, a root that is given as a path serves every tenant, and not only its first.
        expose: `.env` files that need not be hidden, as paths from the root, such as ".env.example".
        writable_git: With True, Git's own files and hooks can be changed too. Git runs those unconfined.
    """

    def __init__(
        self,
        root: FolderSource,
        *,
        writable: bool = True,
        readable: Sequence[PathLike] = (),
        env: Mapping[str, str] | None = None,
        timeout: Duration = 120,
        memory: int = 2 * 2**30,
        processes: int = 256,
        output: int = 30_000,
        approval: ApprovalRule = False,
        trust: Trust | str = Trust.USER,
        sandbox: Sandbox | Literal[False] | None = None,
        shared: bool = False,
        expose: Sequence[PathLike] = (),
        writable_git: bool = False,
    ) -> None:
        if not (sandbox is None or sandbox is False or hasattr(sandbox, "run")):
            raise ConfigError(f"Shell has sandbox={sandbox!r}. Leave it out, or give a Sandbox or False.")
        if sandbox is False and not writable:
            raise ConfigError("Shell cannot keep to writable=False with no sandbox. Leave one of them out.")
        for name, value in (env or {}).items():
            if not (str(name).isidentifier() and isinstance(value, str) and "\0" not in value):
                raise ConfigError(f"Shell cannot set the variable {name!r}. Give a plain name and a string.")
        self._root = Workspace(root, "Shell", writable=writable, shared=shared)
        self._given = sandbox
        self._exposed = checked_exposed(listed(expose, "Shell", "expose"), "Shell")
        self._guards_git = writable and not writable_git and sandbox is not False
        self._within = Confinement(
            writable=writable,
            readable=[
                os.path.abspath(os.path.expanduser(each)) for each in listed(readable, "Shell", "readable")
            ],
            env=dict(env or {}),
            seconds=seconds(timeout, "Shell(timeout=)", ConfigError),
            memory=whole(memory, "Shell(memory=), in bytes,", 2**24, 2**50, ConfigError),
            processes=whole(processes, "Shell(processes=)", 8, 10**6, ConfigError),
            output=whole(output, "Shell(output=)", 100, 10**6, ConfigError),
        )
        effect = "once" if writable else "read"
        self.tools = [FunctionTool(self._shell, name="shell", effect=effect, approval=approval, trust=trust)]

    async def start(self) -> None:
        """Check the folders. Raises `ConfigError`, also on Windows unless a `Sandbox` was given."""
        if sys.platform == "win32" and not self._given:
            raise ConfigError("Shell has no shell on Windows. Run this worker in WSL, or give it a Sandbox.")
        self._root.check()
        if absent := [each for each in self._within.readable if not os.path.exists(each)]:
            raise ConfigError(f"Shell has {absent[0]} in readable=, and it is not there.")

    async def prepare(self, host: Host) -> None:
        """Try the sandbox, and raise `ConfigError` if it does not work on this machine."""
        try:
            await check_sandbox(await self._sandbox(host), replace(self._within, seconds=_PROBE.seconds))
        except ConfigError as error:
            raise ConfigError(f"{error} {_OPT_OUT}") from None

    async def guidance(self, meta: RunMeta) -> str:
        """Tells the model what a command can do, and for how long."""
        rules = [
            f"Each shell command starts afresh in the workspace, and has {self._within.seconds:g} s.",
            "Nothing stays running after it.",
            "" if self._given is False else "It has no network, and its /tmp is emptied afterwards.",
            "It can read Git's history, but not commit or make a repository." if self._guards_git else "",
            "" if self._within.writable else "It cannot write to the workspace.",
        ]
        return " ".join(filter(None, rules))

    async def _sandbox(self, host: Host) -> Sandbox:
        if self._given is False:
            return await host.store(NoSandbox)
        return await host.store(Sandbox) if self._given is None else self._given

    async def _shell(self, ctx: ToolContext[Any], command: str) -> str:
        """Run a shell command in the workspace. Gives its output, then its exit code unless that is 0."""
        if command != storable(command):
            raise InvalidInput("The command has a NUL or a lone surrogate. Remove it.")
        if len(command.encode()) > MAX_COMMAND:
            raise InvalidInput(f"A command has at most {MAX_COMMAND:,} bytes. Split it up.")
        try:
            sandbox = await self._sandbox(ctx.host)
        except ConfigError as error:
            raise NotExecuted(str(error)) from None
        root = await self._root.of(ctx)
        if self._given is False:
            return await self._run(ctx, sandbox, command, root, self._within)
        guard = await asyncio.to_thread(self._guard, root, await ctx.host.store(RuntimeFiles))
        try:
            said = await self._run(ctx, sandbox, command, root, self._confinement(sandbox, root, guard))
        finally:
            renamed = await asyncio.shield(asyncio.to_thread(guard.disable_new_controls))
        if not renamed:
            return said
        names = storable(", ".join(renamed[:MAX_NAMED]))
        return f"{said.rstrip()}\n[renamed to *.disabled-*, as Git would run programs from there: {names}]"

    def _guard(self, root: Path, runtime: RuntimeFiles) -> Guard:
        return Guard(root, PrivateFiles(root, runtime, self._exposed), self._guards_git, self._within.seconds)

    def _confinement(self, sandbox: Sandbox, root: Path, guard: Guard) -> Confinement:
        hidden = [str(each) for each in guard.hidden if root in each.parents]
        elsewhere = [str(each) for each in guard.hidden if root not in each.parents]
        read_only = list(map(str, guard.read_only))
        if not getattr(sandbox, "keeps_read_only", False):
            hidden = hidden + read_only
            read_only = []
        return replace(self._within, hidden=hidden, hidden_elsewhere=elsewhere, read_only=read_only)

    async def _run(
        self, ctx: ToolContext[Any], sandbox: Sandbox, command: str, root: Path, within: Confinement
    ) -> str:
        running = asyncio.create_task(sandbox.run(command, str(root), within))
        # The runtime never interrupts a `once` tool, so this one has to stop itself.
        cancelled = asyncio.create_task(ctx.cancellation.wait())
        try:
            await asyncio.wait([running, cancelled], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            cancelled.cancel()
            await asyncio.wait([running])
        if running.cancelled():
            return "[stopped: it was cancelled, and may have done part of its work]"
        result = running.result()
        if not (result.stopped or result.code):
            return result.output or "[no output]"
        ending = f"[stopped: {result.stopped}]" if result.stopped else f"[exit code {result.code}]"
        return f"{result.output.rstrip()}\n{ending}".lstrip("\n")
