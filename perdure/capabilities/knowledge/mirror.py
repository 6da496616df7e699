"""Keeping an index the same as a folder.

The index holds each file's digest with its passages, and a file is replaced in one write. So there is no
other state to lose in a crash, and workers that index at once write the same thing.
"""

import asyncio
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from perdure.capabilities.decoding import MISREAD
from perdure.capabilities.knowledge.chunks import SIZE, chunks
from perdure.capabilities.knowledge.documents import READERS, keywords, misread
from perdure.capabilities.reading import Unreadable, barred, bytes_inside, shown, stamp, visible
from perdure.capabilities.search import Index
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.storage.search import Namespace, Passage

MAX_FILES = 50_000
MAX_BYTES = 64 * 2**20
MAX_PASSAGES = 20_000
MAX_PATH = 1000
_FORMAT = b"2"
"""Raise it when readers or chunks change, and every file is indexed again."""
NOTHING = f"There is nothing to search. It reads files that end in {', '.join(READERS)}."
_OFFICE = (".doc", ".docx", ".odt", ".rtf", ".ppt", ".pptx", ".xls", ".xlsx")

logger = logging.getLogger("perdure")


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    stamp: tuple[int, ...] = ()
    version: str | None = None
    """None if it has nothing to index."""
    fault: str = ""
    misread: bool = False
    digest: str = ""
    """Of its bytes, even if they could not be parsed."""


class Mirror:
    """What one runtime last saw of one folder. It only saves work."""

    def __init__(self, space: Namespace) -> None:
        self.space = space
        self.files: dict[str, File] = {}
        self.empty = False
        self._lock = asyncio.Lock()
        self._begun = self._finished = 0

    async def update(
        self, index: Index, root: Path, track: Callable[[Sequence[str]], Iterable[str]] = iter
    ) -> None:
        """Callers that wait together share one pass."""
        arrived = self._begun
        async with self._lock:
            if self._finished > arrived:
                return
            self._begun += 1
            # Read in this order, a file that another worker has just added is not taken for a removed one.
            stored = await index.sources(self.space)
            files = await asyncio.to_thread(_survey, root, self.files)
            for name in stored.keys() - files.keys():
                await index.replace(self.space, name, [])
            for name in track([name for name, file in files.items() if file.version != stored.get(name)]):
                files[name], passages = await asyncio.to_thread(_read, root, name, files[name])
                await index.replace(self.space, name, passages)
            for name, file in files.items():
                if file.fault and (name not in self.files or self.files[name].fault != file.fault):
                    logger.warning("Knowledge in %s: %s %s, so it was skipped.", root, name, file.fault)
                if file.misread and not (name in self.files and self.files[name].misread):
                    logger.warning("Knowledge in %s: %s %s.", root, name, MISREAD)
            empty = not any(file.version for file in files.values())
            if empty and not self.empty:
                logger.warning("Knowledge in %s: %s", root, NOTHING)
            self.files, self.empty, self._finished = files, empty, self._begun

    def is_current(self, passage: Passage) -> bool:
        """A slower worker may have written what the file said before."""
        return passage.source in self.files and self.files[passage.source].version == passage.version


def _survey(root: Path, known: dict[str, File]) -> dict[str, File]:
    found = list(islice(_walk(root), MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise ConfigError(f"The folder has over {MAX_FILES:,} documents. Give Knowledge a smaller one.")
    files = {}
    for file in found:
        name = shown(file.path, root)
        if len(name.encode()) > MAX_PATH:
            file = replace(file, fault=f"has a path of over {MAX_PATH:,} bytes")
        if file.fault:
            files[name] = file
        elif name in known and (known[name].path, known[name].stamp) == (file.path, file.stamp):
            files[name] = known[name]
        else:
            try:
                files[name] = _examined(file, bytes_inside(root, file.path, MAX_BYTES), known.get(name))
            except Unreadable as error:
                files[name] = File(file.path, fault=str(error))
    return files


def _examined(file: File, data: bytes, before: File | None) -> File:
    digest = _digest(data)
    if before and (before.path, before.digest) == (file.path, digest):
        return replace(before, stamp=file.stamp)
    return replace(file, version=digest, digest=digest, misread=misread(file.path.suffix.lower(), data))


def _walk(root: Path) -> Iterator[File]:
    errors: list[OSError] = []
    for folder, folders, names in os.walk(root, onerror=errors.append):
        folders[:] = sorted(filter(visible, folders))
        for path in (Path(folder, name) for name in folders):
            if path.is_symlink() and (why := barred(root, path)):
                yield File(path, fault=why)
        for path in (Path(folder, name) for name in sorted(filter(visible, names))):
            if path.suffix.lower() in READERS:
                yield File(path, stamp(path))
            elif path.suffix.lower() in _OFFICE:
                yield File(path, fault="is an office document (save it as PDF, HTML or text)")
    for error in errors:
        yield File(Path(error.filename), fault=f"cannot be read: {error.strerror}")


def _read(root: Path, name: str, file: File) -> tuple[File, list[Passage]]:
    if file.version is None:
        return file, []
    try:
        data = bytes_inside(root, file.path, MAX_BYTES)
    except Unreadable as error:
        # With no stamp it is tried again, as the cause may pass while the file stays the same.
        return File(file.path, fault=str(error)), []
    version, suffix = _digest(data), file.path.suffix.lower()
    file = replace(file, digest=version)
    try:
        about = keywords(suffix, data)[: SIZE // 4]
        parts = list(islice(chunks(READERS[suffix](data)), MAX_PASSAGES + 1))
        if len(parts) > MAX_PASSAGES:
            raise Unreadable(f"has over {MAX_PASSAGES:,} passages (split it)")
    except Exception as error:  # a parser can raise anything at a damaged file
        fault = str(error) if isinstance(error, Unreadable) else f"is damaged ({repr(error)[:200]})"
        return replace(file, version=None, fault=fault), []
    prefix, title = _digest(f"{version}{name}".encode()), Path(name).stem
    passages = [
        # The first line lets a passage be found by its file's name, its headings and the front matter.
        Passage(
            f"{prefix}-{number:05}",
            f"{title} {part.heading}{f' {about}' if about and not number else ''}\n{part.text}",
            {"place": part.place, "heading": part.heading},
            version=version,
        )
        for number, part in enumerate(parts)
    ]
    return replace(file, version=version if passages else None), passages


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16, salt=_FORMAT).hexdigest()
