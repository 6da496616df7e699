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

from perdure.capabilities.knowledge.chunks import SIZE, chunks
from perdure.capabilities.knowledge.documents import OTHER_DOCUMENTS, READERS, TEXT_READERS, searchable
from perdure.capabilities.reading import (
    Unreadable,
    bytes_inside,
    encoding_warning,
    is_visible,
    printable_name,
    stamp,
    why_refused,
)
from perdure.capabilities.search import Index
from perdure.capabilities.words import weighted
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.storage.search import Namespace, Passage

MAX_FILES = 50_000
"""Each search looks at every file's times first, which must stay quick."""
MAX_BYTES = 64 * 2**20
"""Of one file, which is read into memory whole. A long PDF with pictures fits."""
MAX_PASSAGES = 20_000
"""Of one file, whose passages are replaced in a single write."""
MAX_PATH = 1000
"""In bytes. The path is the passages' source, which must fit in a PostgreSQL index."""
MAX_KEYWORDS = SIZE // 4
"""In characters. More would crowd out the words of the first passage, which they are stored with."""
MAX_HIDDEN_NAMES = 200
"""In characters, of the list of a file's hidden parts in a warning."""
_FORMAT = b"4"
"""Part of each file's digest. Raise it when readers or chunks change, and every file is indexed again."""
NOTHING = f"There is nothing to search. It reads files that end in {', '.join(READERS)}."

logger = logging.getLogger("perdure")


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    stamp: tuple[int, ...] = ()
    version: str | None = None
    """The digest that the file's passages are stored under, or None if it has nothing to index."""
    fault: str = ""
    warning: str = ""
    """Why its text may be garbled or is not all read, or empty."""
    digest: str = ""
    """The digest of the file's bytes, even if they could not be parsed."""


class Mirror:
    """What one runtime last saw of one folder, so that unchanged files are not read again."""

    def __init__(self, space: Namespace) -> None:
        self.space = space
        self.files: dict[str, File] = {}
        self.empty = False
        self._lock = asyncio.Lock()
        self._begun = 0
        self._finished = 0

    async def update(
        self, index: Index, root: Path, track: Callable[[Sequence[str]], Iterable[str]] = iter
    ) -> None:
        """Bring the index up to date with the folder. Callers that wait together share one pass."""
        arrived = self._begun
        async with self._lock:
            if self._finished > arrived:
                return
            self._begun += 1
            # Read in this order, a file that another worker has just added is not taken for a removed one.
            stored = await index.sources(self.space)
            files = await asyncio.to_thread(_scan_folder, root, self.files)
            for name in stored.keys() - files.keys():
                await index.replace(self.space, name, [])
            for name in track([name for name, file in files.items() if file.version != stored.get(name)]):
                files[name], passages = await asyncio.to_thread(_read, root, name, files[name])
                await index.replace(self.space, name, passages)
            for name, file in files.items():
                if file.fault and (name not in self.files or self.files[name].fault != file.fault):
                    logger.warning("Knowledge in %s: %s %s, so it was skipped.", root, name, file.fault)
                if file.warning and not (name in self.files and self.files[name].warning):
                    logger.warning("Knowledge in %s: %s %s.", root, name, file.warning)
            empty = not any(file.version for file in files.values())
            if empty and not self.empty:
                logger.warning("Knowledge in %s: %s", root, NOTHING)
            self.files = files
            self.empty = empty
            self._finished = self._begun

    def is_current(self, passage: Passage) -> bool:
        """Whether a passage is from the file as it is now. A slower worker may have written an older one."""
        return passage.source in self.files and self.files[passage.source].version == passage.version


def _scan_folder(root: Path, known: dict[str, File]) -> dict[str, File]:
    found = list(islice(_walk(root), MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise ConfigError(f"The folder has over {MAX_FILES:,} documents. Give Knowledge a smaller one.")
    files = {}
    for file in found:
        name = printable_name(file.path, root)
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
    warning = encoding_warning(data) if file.path.suffix.lower() in TEXT_READERS else ""
    return replace(file, version=digest, digest=digest, warning=warning)


def _walk(root: Path) -> Iterator[File]:
    errors: list[OSError] = []
    for folder, folders, names in os.walk(root, onerror=errors.append):
        folders[:] = sorted(filter(is_visible, folders))
        for path in (Path(folder, name) for name in folders):
            if path.is_symlink() and (why := why_refused(root, path)):
                yield File(path, fault=why)
        for path in (Path(folder, name) for name in sorted(filter(is_visible, names))):
            if path.suffix.lower() in READERS:
                yield File(path, stamp(path))
            elif path.suffix.lower() in OTHER_DOCUMENTS:
                yield File(path, fault="is in a format that is not read (save it as .docx, .xlsx or .pptx)")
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
    version = _digest(data)
    suffix = file.path.suffix.lower()
    file = replace(file, digest=version)
    try:
        document = READERS[suffix](data)
        parts = list(islice(chunks(document), MAX_PASSAGES + 1))
        if len(parts) > MAX_PASSAGES:
            raise Unreadable(f"has over {MAX_PASSAGES:,} passages (split it)")
    except BaseException as error:  # a parser can raise anything, and a panic in Rust is no Exception
        fault = str(error) if isinstance(error, Unreadable) else f"is damaged ({repr(error)[:200]})"
        return replace(file, version=None, fault=fault), []
    if document.hidden:
        hidden = ", ".join(document.hidden)[:MAX_HIDDEN_NAMES]
        file = replace(file, warning=f"has hidden parts, which are not searched: {hidden}")
    prefix = _digest(f"{version}{name}".encode())
    passages = []
    for number, part in enumerate(parts):
        # The first line lets a passage be found by its file's name, its headings and the front matter.
        about = f"{Path(name).stem} {part.heading}"
        if number == 0 and document.keywords:
            about += f" {document.keywords[:MAX_KEYWORDS]}"
        text = f"{about}\n{part.text}"
        metadata = {"place": part.place, "heading": part.heading}
        terms = weighted(searchable(text))
        passages.append(Passage(f"{prefix}-{number:05}", text, metadata, version=version, terms=terms))
    return replace(file, version=version if passages else None), passages


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16, salt=_FORMAT).hexdigest()
