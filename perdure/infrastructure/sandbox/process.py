"""A tree of processes, kept within its limits."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from perdure.kernel.tools.sandbox import CommandResult, Confinement

CHECK_SECONDS = 0.1
"""How often limits are checked. Each check reads all of /proc, so it cannot be much more often."""
LAST_OUTPUT_SECONDS = 2
"""The seconds to wait for the pipe to close. With no sandbox, a daemon can hold it for ever."""

_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb"}


def shell(command: str, within: Confinement) -> list[str]:
    """The arguments that run a command in a shell, with its limits and variables.

    The variables are set inside the sandbox, so that one such as LD_PRELOAD cannot act on the sandbox itself.
    """
    # Not `ulimit -v`: Node, Go and Java reserve far more address space than they use.
    limits = f'ulimit -c 0; ulimit -d {within.memory // 1024} 2>/dev/null; exec "$@"'
    variables = [f"{name}={value}" for name, value in {**_ENV, **within.env}.items()]
    program = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    return ["/bin/sh", "-c", limits, "sh", "/usr/bin/env", *variables, program, "-c", "--", command]


class Unconfined:
    """Runs commands within their limits, but with no sandbox."""

    async def run(self, command: str, root: str, within: Confinement) -> CommandResult:
        return await supervised(shell(command, within), root, within)


class _Output(asyncio.SubprocessProtocol):
    """Collects a command's output. Past the limit it keeps the start and the end, which usually say most."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._kept = bytearray()
        self._lost = 0
        self.exited = asyncio.Event()
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._kept += data
        if (over := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + over]
            self._lost += over

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def text(self) -> str:
        gap = f"\n[{self._lost:,} bytes left out]\n".encode() if self._lost else b""
        whole = self._kept[: self._half] + gap + self._kept[self._half :]
        return whole.decode(errors="replace").replace("\0", "\ufffd")


async def supervised(
    argv: Sequence[str], root: str, within: Confinement, descriptors: Sequence[int] = ()
) -> CommandResult:
    """Run a command until it ends or passes a limit, and then kill whatever is left of its process group."""
    process, output = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Output(within.output),
        *argv,
        cwd=root,
        env={},
        pass_fds=descriptors,
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # which also keeps it from the worker's terminal
    )
    try:
        stopped = await _watch(process.get_pid(), output.exited, within)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.get_pid(), signal.SIGKILL)
        try:
            await _within(LAST_OUTPUT_SECONDS, output.closed)
        finally:
            process.close()
    code = process.get_returncode()
    return CommandResult(-signal.SIGKILL if code is None else code, output.text(), stopped)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def _watch(pid: int, exited: asyncio.Event, within: Confinement) -> str:
    """Wait for the command. Returns the limit that it passed, in words, or "" if it ended by itself."""
    deadline = time.monotonic() + within.seconds
    while not await _within(CHECK_SECONDS, exited):
        if time.monotonic() > deadline:
            return f"it ran for more than {within.seconds:g} s"
        sizes = await asyncio.to_thread(_resident, pid)
        if len(sizes) > within.processes:
            return f"it had more than {within.processes:,} processes"
        if sum(sizes) > within.memory:
            return f"it used more than {within.memory:,} bytes of memory"
    return ""


def _resident(ancestor: int) -> list[int]:
    """The memory of each process in a tree. A cgroup would be exact, but few workers may make one."""
    children: dict[int, list[int]] = defaultdict(list)
    pages: dict[int, int] = {}
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            pages[int(pid)] = int(fields[21])  # rss, counting from the field after the name
            children[int(fields[1])].append(int(pid))  # ppid
    tree = [ancestor]
    for each in tree:
        tree += children.pop(each, [])
    return [pages.get(each, 0) * os.sysconf("SC_PAGE_SIZE") for each in tree]
