"""The files under a root, reached so that no link leads out, not even one made a moment ago."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from perdure.capabilities import git
from perdure.capabilities.private_files import PrivateFiles
from perdure.capabilities.reading import Unreadable, confined
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.tools.sandbox import PRIVATE

MAX_FILE = 5_000_000
"""In bytes. A file is held in memory and compared whole, and no source file comes near this."""
MAX_PATH = 1000
"""In characters, which leaves room for the root within the system's limit on a path."""


class Stored(NamedTuple):
    data: bytes
    status: os.stat_result


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Tree:
    """The files under one root. Every method but `locate` takes a path that `locate` gave."""

    def __init__(self, root: Path, private: PrivateFiles | None = None, guards_git: bool = True) -> None:
        self.root = root
        self._private = private
        self._guards_git = guards_git

    def _is_private(self, path: Path) -> bool:
        return self._private is not None and self._private.has(path)

    def check_may_write(self, path: str, content: str) -> None:
        if self._guards_git and git.would_control(self.root / path, content):
            raise InvalidInput(f"{path} could make Git run a program, so agents cannot change it.")

    def locate(self, path: str, follow: bool = True) -> str:
        """The path from the root, with no links in it."""
        if len(path) > MAX_PATH or not path.isprintable():
            raise InvalidInput(f"A path has at most {MAX_PATH:,} characters, all of them printable.")
        try:
            real = confined(self.root, self.root / path)
        except Unreadable as error:
            raise InvalidInput(f"{path} {error}. Give a path in the workspace.") from None
        if self._is_private(real) or self._is_private(self.root / path):
            raise InvalidInput(f"{path} may hold secrets, and is closed to agents.")
        inside = real.relative_to(self.root)
        if not follow and real != Path(os.path.normpath(self.root / path)):
            raise InvalidInput(f"{path} is a link to {inside}. To change that file, give its own path.")
        return inside.as_posix()

    @contextmanager
    def folder(self, path: str, create: bool = False) -> Iterator[int]:
        """Open a folder one name at a time, following no link, and give its file descriptor."""
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        held = os.open(self.root, flags)
        try:
            for name in PurePosixPath(path).parts:
                if name in ("/", ".."):
                    raise InvalidInput(f"{path} is outside the workspace.")
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=held)
                        os.fsync(held)
                outer = held
                held = os.open(name, flags, dir_fd=outer)
                os.close(outer)
            yield held
        finally:
            os.close(held)

    def read(self, path: str) -> Stored | None:
        """A file's bytes and status, or None if there is no such file."""
        parent, name = os.path.split(path)
        try:
            with self.folder(parent) as folder:
                # Without O_NONBLOCK, opening a named pipe would wait for a writer.
                file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno in (errno.EIO, errno.EMFILE, errno.ENFILE):
                raise
            raise InvalidInput(f"{path} cannot be opened: {error.strerror}.") from None
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                raise InvalidInput(f"{path} is not a file. If it is a folder, use list_files.")
            with open(file, "rb", closefd=False) as stream:
                data = stream.read(MAX_FILE + 1)
        finally:
            os.close(file)
        if len(data) > MAX_FILE:
            raise InvalidInput(f"{path} is too large: the limit is {MAX_FILE:,} bytes.")
        return Stored(data, status)

    def names(self, path: str) -> list[str]:
        """The sorted names in a folder. The name of a folder ends in a slash."""
        try:
            with self.folder(path) as folder, os.scandir(folder) as entries:
                return sorted(
                    os.fsencode(each.name).decode(errors="replace") + "/" * each.is_dir(follow_symlinks=False)
                    for each in entries
                    if each.name != PRIVATE and not self._is_private(self.root / path / each.name)
                )
        except OSError as error:
            raise InvalidInput(f"{path} cannot be listed: {error.strerror}.") from None

    def move(self, source: str, target: str) -> None:
        origin, old = os.path.split(source)
        parent, new = os.path.split(target)
        with self.folder(origin) as leaving, self.folder(parent, create=True) as entering:
            os.replace(old, new, src_dir_fd=leaving, dst_dir_fd=entering)
            os.fsync(entering)
            os.fsync(leaving)

    def write(self, path: str, data: bytes, like: os.stat_result | None = None) -> None:
        """Make a new file, with the owner and mode of `like`."""
        parent, name = os.path.split(path)
        with self.folder(parent, create=True) as folder:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(name, flags, 0o600 if like else 0o666, dir_fd=folder), "wb") as file:
                file.write(data)
                file.flush()
                if like:
                    with suppress(OSError):  # only root may give a file away
                        os.fchown(file.fileno(), like.st_uid, like.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(like.st_mode))
                os.fsync(file.fileno())
            os.fsync(folder)
