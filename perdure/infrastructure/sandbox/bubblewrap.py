"""The `Sandbox` on Linux."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perdure.infrastructure.sandbox.process import shell, supervised
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.sandbox import PRIVATE, CommandResult, Confinement

SCRATCH = 256 * 2**20
"""The size of each of /tmp and /dev/shm, which are held in memory."""

_PROGRAMS = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
# The rest of /etc can hold keys and passwords.
_SETTINGS = ["/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types"]


class Bubblewrap:
    def __init__(self) -> None:
        if not (program := shutil.which("bwrap")):
            raise ConfigError("There is no sandbox: install bubblewrap 0.8 or later, which needs Linux.")
        self._program = os.path.abspath(program)

    async def run(self, command: str, root: str, within: Confinement) -> CommandResult:
        argv = [
            *(self._program, "--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent"),
            *("--cap-drop", "ALL", "--hostname", "sandbox", "--chdir", root),
            *(word for mount in _mounts(root, within) for word in mount),
            *("--", *shell(command, within)),
        ]
        return await supervised(argv, root, within)


def _mounts(root: str, within: Confinement) -> Iterator[tuple[str, ...]]:
    """In order: a later one covers an earlier one."""
    for path in _PROGRAMS + _SETTINGS:
        yield "--ro-bind-try", path, path
    yield "--proc", "/proc", "--dev", "/dev"
    for path in ("/tmp", "/dev/shm"):
        yield "--size", str(SCRATCH), "--tmpfs", path
    for path in within.readable:
        yield "--ro-bind", path, path
    hidden = [path for path in map(Path, within.hidden) if path.exists()]
    # A mount point cannot be renamed, so no command can move a hidden path into the next one's sight.
    above = {str(each) for path in hidden for each in path.parents if each.is_relative_to(root)}
    for path in sorted({root, *above}):
        yield "--bind" if within.writable else "--ro-bind", path, path
    private = Path(root, PRIVATE)
    if private.is_symlink():
        raise ConfigError(f"{private} is a link, so it cannot be hidden from commands. Make it a folder.")
    with suppress(OSError):  # where we cannot make it, neither can the command
        private.mkdir()
    for each in sorted({private, *hidden}, reverse=True):
        if each.is_dir():
            yield "--tmpfs", str(each), "--remount-ro", str(each)
        elif each.exists():
            yield "--ro-bind", os.devnull, str(each)
    for path in ("/proc", "/dev", "/"):
        yield "--remount-ro", path
