"""Blobs as files. Names are hashed, so that none can leave the folder or clash on a file system."""

import asyncio
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from perdure.kernel.core.errors import ConfigError, StorageFull

T = TypeVar("T")


DRAFT = "tmp"
"""The prefix of a file's name while it is being written."""


def hashed(name: str) -> str:
    """A safe file name for any text. At 128 bits, two names will not collide."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]


class FolderBlobStore:
    """A `BlobStore` with a folder for each tenant and run, so that erasing a run removes one folder."""

    def __init__(self, folder: str | os.PathLike[str], *, file_name: Callable[[str], str] = hashed) -> None:
        self._root = Path(folder).expanduser().absolute()
        self._file_name = file_name

    def _folder(self, tenant: str, run_id: str) -> Path:
        return self._root / hashed(tenant) / hashed(run_id)

    def _path(self, tenant: str, run_id: str, key: str) -> Path:
        return self._folder(tenant, run_id) / self._file_name(key)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageFull(f"The disk that holds {self._root} is full. Free some space.") from None
            raise ConfigError(
                f"{self._root} cannot hold artifacts ({error.strerror}). Name a folder that you can write to."
            ) from None

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        await self._in_thread(lambda: self._write(self._path(tenant, run_id, key), data))

    def _write(self, path: Path, data: bytes) -> None:
        """Write and sync a draft, and then rename it, so that a crash leaves the whole file or none."""
        folders = path.parents[:3]  # the run's, the tenant's and the root
        for folder in reversed(folders):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(prefix=DRAFT, dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        if os.name != "posix":  # Windows cannot open a folder
            return
        # A new name survives a power cut only once its folder is synced.
        for folder in folders:
            handle = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        return await self._in_thread(lambda: _unless_missing(self._path(tenant, run_id, key).read_bytes))

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        await self._in_thread(lambda: _unless_missing(self._path(tenant, run_id, key).unlink))

    async def erase(self, tenant: str, run_id: str) -> None:
        await self._in_thread(lambda: _unless_missing(lambda: shutil.rmtree(self._folder(tenant, run_id))))

    async def files(self, tenant: str, run_id: str) -> list[Path]:
        return await self._in_thread(
            lambda: _unless_missing(lambda: list(self._folder(tenant, run_id).iterdir())) or []
        )


def _unless_missing(work: Callable[[], T]) -> T | None:
    with suppress(FileNotFoundError):
        return work()
    return None
