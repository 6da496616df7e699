"""A folder that is given as a path, or as a function of the run for a workspace per tenant."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from perdure.agents.values import resolved
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.identity import RunMeta

PathLike = str | os.PathLike[str]
FolderSource = PathLike | Callable[[RunMeta], PathLike | Awaitable[PathLike]]


class Folder:
    def __init__(self, source: FolderSource, what: str) -> None:
        if not (callable(source) or isinstance(source, str | os.PathLike)):
            raise ConfigError(
                f"{what} was given {source!r}. Give a folder's path, or a function of the RunMeta."
            )
        self._source, self._what = source, what
        self.fixed = None if callable(source) else _absolute(source)
        """The folder, if it is the same for every run."""

    def check(self) -> None:
        """For an augment's `start`."""
        if self.fixed:
            self._existing(self.fixed)

    async def of(self, meta: RunMeta) -> Path:
        """With its links resolved. Raises `ConfigError` if it is not there."""
        source = self._source
        return self._existing(
            self.fixed or _absolute(await resolved(source(meta)) if callable(source) else source)
        )

    def _existing(self, path: Path) -> Path:
        if not path.is_dir():
            raise ConfigError(f"{self._what} has no folder at {path}. Create it, or give another.")
        return path.resolve()


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()
