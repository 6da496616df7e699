"""The `Sandbox` on Linux."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from perdure.infrastructure.sandbox.process import shell, supervised
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.tools.sandbox import PRIVATE, CommandResult, Confinement

SCRATCH = 256 * 2**20
"""The size of each of /tmp and /dev/shm, which are held in memory."""

MAX_GUARDED = 800
"""The most paths that are hidden, read-only or kept in place. Many systems let a process open 1,024 files."""

_PROGRAMS = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
# The rest of /etc can hold keys and passwords.
_SETTINGS = ["/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types"]


class Bubblewrap:
    keeps_read_only = True

    def __init__(self) -> None:
        if not (program := shutil.which("bwrap")):
            raise ConfigError("There is no sandbox: install bubblewrap, which needs Linux.")
        self._program = os.path.abspath(program)

    async def run(self, command: str, root: str, within: Confinement) -> CommandResult:
        with ExitStack() as stack:
            bound = [(option, _opened(path, stack), path) for option, path in _bindings(root, within)]
            argv = [
                *(self._program, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"),
                *("--cap-drop", "ALL", "--hostname", "sandbox", "--chdir", root),
                *(word for mount in _mounts(root, within, bound) for word in mount),
                *("--", *shell(command, within)),
            ]
            return await supervised(argv, root, within, [descriptor for _, descriptor, _ in bound])


def _bindings(root: str, within: Confinement) -> list[tuple[str, str]]:
    """The mounts of the root and its parts, each as an option and a path. The outer ones come first."""
    guarded = {Path(each) for each in (*within.hidden, *within.read_only) if os.path.exists(each)}
    # A mount point cannot be renamed, so no command can move a guarded path out of the next one's way.
    above = {str(each) for path in guarded for each in path.parents if each.is_relative_to(root)}
    if len(guarded) + len(above) > MAX_GUARDED:
        raise NotExecuted(
            f"The workspace has over {MAX_GUARDED} .env files, repositories and folders that hold them. "
            "Give Shell a smaller root."
        )
    option = "--bind-fd" if within.writable else "--ro-bind-fd"
    return [
        *((option, path) for path in sorted({root, *above})),
        *(("--ro-bind-fd", path) for path in within.read_only),
    ]


def _opened(path: str, stack: ExitStack) -> int:
    """A descriptor of the path, to mount in its place.

    Given only a name, bubblewrap would follow a link that another command has just put there.
    """
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError as error:
        raise NotExecuted(f"The sandbox could not be set up: {error.strerror}. Try again.") from None
    stack.callback(os.close, descriptor)
    if os.readlink(f"/proc/self/fd/{descriptor}") != path:
        raise NotExecuted("The workspace changed while the sandbox was being set up. Try again.")
    return descriptor


def _mounts(root: str, within: Confinement, bound: list[tuple[str, int, str]]) -> Iterator[tuple[str, ...]]:
    """Bubblewrap's options for the file system, in order: a later mount covers an earlier one."""
    for path in _PROGRAMS + _SETTINGS:
        yield "--ro-bind-try", path, path
    yield "--proc", "/proc", "--dev", "/dev"
    for path in ("/tmp", "/dev/shm"):
        yield "--size", str(SCRATCH), "--tmpfs", path
    for path in within.readable:
        yield "--ro-bind", path, path
    for option, descriptor, path in bound:
        yield option, str(descriptor), path
    private = Path(root, PRIVATE)
    if private.is_symlink():
        raise ConfigError(f"{private} is a link, so it cannot be hidden from commands. Make it a folder.")
    with suppress(OSError):  # where we cannot make it, neither can the command
        private.mkdir()
    for each in sorted({private, *map(Path, within.hidden), *_seen_elsewhere(within)}, reverse=True):
        if os.path.isdir(each):
            yield "--tmpfs", str(each), "--remount-ro", str(each)
        elif os.path.exists(each):
            yield "--ro-bind", os.devnull, str(each)
    for path in ("/proc", "/dev", "/"):
        yield "--remount-ro", path


def _seen_elsewhere(within: Confinement) -> Iterator[Path]:
    """Where hidden paths would show through other mounts, as an application in /usr/src/app would."""
    for mount in (*_PROGRAMS, *within.readable):
        source = os.path.realpath(mount)
        for path in map(Path, (*within.hidden, *within.hidden_elsewhere)):
            if path.is_relative_to(source):
                yield mount / path.relative_to(source)
