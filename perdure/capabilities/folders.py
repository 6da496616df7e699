"""A folder that is given as a path, or as a function of the run for a workspace per tenant."""

import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from perdure.agents.values import resolved
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.core.identity import RunMeta

PathLike = str | os.PathLike[str]
FolderSource = PathLike | Callable[[RunMeta], PathLike | Awaitable[PathLike]]

logger = logging.getLogger("perdure")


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
        if self.fixed and not self.fixed.is_dir():
            raise ConfigError(self._fault(self.fixed))

    async def of(self, meta: RunMeta) -> Path:
        """With its links resolved. Raises `NotExecuted` if it is not there."""
        path = await self.named_for(meta)
        if not path.is_dir():
            # A model reads the error, so only the log gets the path.
            logger.warning("%s", self._fault(path))
            raise NotExecuted(f"{self._what} has no folder for this run. The worker's log has the details.")
        return path.resolve()

    async def named_for(self, meta: RunMeta) -> Path:
        """It may not be there."""
        source = self._source
        return self.fixed or _absolute(await resolved(source(meta)) if callable(source) else source)

    def _fault(self, path: Path) -> str:
        if path.is_file():
            return f"{self._what} was given the file {path}. Give a folder, such as the one that holds it."
        return f"{self._what} has no folder at {path}. Create it, or give another."


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()
