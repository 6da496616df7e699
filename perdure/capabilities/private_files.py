"""What no agent may see in a folder that it is given: `.env` files, and the runtime's own. These block."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.tools.sandbox import PRIVATE, RuntimeFiles

LINKED = f"{PRIVATE}/commands/linked"
"""Where a root's `.env` links have led, one JSON string to a line, since a command can remove a link."""


def checked_exposed(paths: Iterable[str | os.PathLike[str]], what: str) -> frozenset[PurePosixPath]:
    """The paths of the option `expose`, each of which must name a `.env` file under the root."""
    exposed = frozenset(map(PurePosixPath, paths))
    for path in exposed:
        if path.is_absolute() or ".." in path.parts or not _has_env_name(path.name):
            raise ConfigError(
                f'{what} has {path} in expose=. Give a .env path from the root: ".env.example".'
            )
    return exposed


def real(path: str | Path) -> Path:
    """The path with its links resolved. Unlike `Path.resolve`, this does not raise at a loop of links."""
    return Path(os.path.realpath(path))


def is_within(path: Path, folder: Path) -> bool:
    """Whether the path is in the folder, ignoring case as some file systems do."""
    return Path(str(path).casefold()).is_relative_to(str(folder).casefold())


def _has_env_name(name: str) -> bool:
    return name.casefold() == ".env" or name.casefold().startswith(".env.")


def _linked(root: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError, TypeError):
        yield from (root / json.loads(line) for line in (root / LINKED).read_bytes().splitlines())


class PrivateFiles:
    """The private files of one root. `root` must have its links resolved."""

    def __init__(self, root: Path, runtime: RuntimeFiles, exposed: Collection[PurePosixPath]) -> None:
        self._runtime = runtime
        self._exposed = {root / each for each in exposed}
        self.remembered = set(_linked(root))
        found = {
            *map(real, [*runtime.files, *runtime.folders]),
            *self._of_application(root),
            *self.remembered,
        }
        # An application may give an agent a workspace inside its own folder.
        self.known = {each for each in found if not root.is_relative_to(each)}
        """The private paths that need no search, inside the root or not. They need not exist."""
        self._prefixes = tuple(f"{each}{os.sep}".casefold() for each in self.known)

    def _of_application(self, root: Path) -> Iterator[Path]:
        """The application's `.env` files and `.perdure` folders, from the working folder upwards."""
        folders = [root]
        with suppress(FileNotFoundError):  # the working folder has been deleted
            folders += [Path.cwd(), *Path.cwd().parents]
        for folder in folders:
            yield real(folder / PRIVATE)
            names = {".env"}
            with suppress(OSError):
                names.update(filter(_has_env_name, os.listdir(folder)))
            yield from (real(folder / name) for name in names if self.is_env_file(folder / name))

    def is_env_file(self, path: Path) -> bool:
        # A folder named .env is a virtual environment.
        return _has_env_name(path.name) and path not in self._exposed and not os.path.isdir(path)

    def has(self, path: Path) -> bool:
        return self.is_env_file(path) or f"{path}{os.sep}".casefold().startswith(self._prefixes)

    def make_absent(self) -> None:
        """Create the runtime's missing files now, since a sandbox can hide only what exists."""
        for folder in self._runtime.folders:
            with suppress(OSError):
                os.makedirs(folder, 0o700, exist_ok=True)
        for file in self._runtime.files:
            with suppress(OSError):
                # Never open one that exists: closing it would drop this process's locks on the database.
                os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
