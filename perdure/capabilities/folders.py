"""A folder that is given as a path, or as a function of the run for a workspace per tenant."""

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from perdure.agents.values import resolved
from perdure.kernel.core.errors import ConfigError, NotExecuted
from perdure.kernel.core.identity import RunMeta
from perdure.kernel.tools.sandbox import PRIVATE

PathLike = str | os.PathLike[str]
FolderSource = PathLike | Callable[[RunMeta], PathLike | Awaitable[PathLike]]

logger = logging.getLogger("perdure")


class Folder:
    """An augment's folder. `what` names the augment in errors."""

    def __init__(self, source: FolderSource, what: str) -> None:
        if not (callable(source) or isinstance(source, str | os.PathLike)):
            raise ConfigError(
                f"{what} was given {source!r}. Give a folder's path, or a function of the RunMeta."
            )
        self._source = source
        self._what = what
        self.fixed = None if callable(source) else _absolute(source)
        """The folder, if it is the same for every run."""

    def check(self) -> None:
        """Raise `ConfigError` if a fixed folder is missing. An augment calls this as it starts."""
        if self.fixed and not self.fixed.is_dir():
            raise ConfigError(self._fault(self.fixed))

    async def of(self, meta: RunMeta) -> Path:
        """The run's folder, with its links resolved. Raises `NotExecuted` if it is not there."""
        path = await self.named_for(meta)
        if not path.is_dir():
            # A model reads the error, so only the log gets the path.
            logger.warning("%s", self._fault(path))
            raise NotExecuted(f"{self._what} has no folder for this run. The worker's log has the details.")
        return path.resolve()

    async def named_for(self, meta: RunMeta) -> Path:
        """The path of the run's folder, which need not exist."""
        source = self._source
        return self.fixed or _absolute(await resolved(source(meta)) if callable(source) else source)

    def _fault(self, path: Path) -> str:
        if path.is_file():
            return f"{self._what} was given the file {path}. Give a folder, such as the one that holds it."
        return f"{self._what} has no folder at {path}. Create it, or give another."


class Workspace(Folder):
    """A folder that agents may write to, so that one tenant's work could reach another.

    If it is given as a path, it serves the first tenant that uses it. The folder itself records which, so
    that every augment and worker that is given it agrees.
    """

    def __init__(self, source: FolderSource, what: str, *, writable: bool, shared: bool) -> None:
        super().__init__(source, what)
        self._writable = writable
        self._shared = shared

    async def of(self, meta: RunMeta) -> Path:
        path = await super().of(meta)
        if self._shared or not self.fixed:
            return path
        record = path / PRIVATE / "tenant"
        if (tenant := await asyncio.to_thread(self._tenant, record, meta.tenant)) != meta.tenant:
            logger.warning(
                "%s refuses tenant %s, because %s serves tenant %s. Give it a function of the RunMeta for a "
                "folder each, or shared=True. To hand the folder over, delete %s.",
                *(self._what, meta.tenant, path, tenant, record),
            )
            raise NotExecuted(
                f"{self._what} has no folder for this tenant. The worker's log has the details."
            )
        return path

    def _tenant(self, record: Path, asking: str) -> str:
        if self._writable and not record.exists():
            _claim(record, asking)
        try:
            return (record / "name").read_bytes().decode()
        except (FileNotFoundError, NotADirectoryError):
            if self._writable and os.access(record.parent.parent, os.W_OK):
                raise NotExecuted(
                    f"{self._what} cannot record its tenant in the folder's {PRIVATE}."
                ) from None
            return asking  # nobody has written there


def _claim(record: Path, tenant: str) -> None:
    """Record the tenant, unless one is recorded. Renaming a folder fails if another got there first."""
    with suppress(OSError):  # the caller reads what came of it
        record.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=record.parent))
        try:
            (draft / ".gitignore").write_text("*\n")
            with open(draft / "name", "wb") as file:
                file.write(tenant.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.chmod(0o755)  # workers may run as different users
            draft.rename(record)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()
