"""Applying a plan whole, whenever the process dies.

The new files, and copies of the old ones, are first written to the plan's own folder. A manifest then
commits it. From there on, whoever holds the root's lock finishes it, or undoes it if it cannot be finished.
The manifest ends as a receipt, for a worker that has to find out what happened.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from perdure.capabilities.files.plan import Step
from perdure.capabilities.files.tree import Tree, version_of
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.tools.sandbox import PRIVATE

KEEP_RECEIPTS = 30 * 86_400
"""Thirty days, in seconds. A crashed run may wait that long for a worker to ask about its plan."""

_HOME = f"{PRIVATE}/plans"
_OPEN = f"{_HOME}/open"
_RECEIPTS = f"{_HOME}/receipts"


class Entry(NamedTuple):
    """A file's versions, where None stands for no file, and the folders that must be made for it."""

    path: str
    before: str | None
    after: str | None
    folders: list[str]


@contextmanager
def settled(tree: Tree) -> Iterator[None]:
    """The root, locked against other workers, with no plan half applied."""
    import fcntl  # Windows has none, and must still be able to import the other capabilities

    with tree.folder("") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (tree.root / _OPEN).is_dir():
            with tree.folder(_OPEN) as folder:
                names = sorted(os.listdir(folder))
            for name in names:
                Journal(tree, name).settle()
        yield


class Journal:
    """The staged files and the manifest of one plan. Use it only inside `settled`."""

    def __init__(self, tree: Tree, name: str) -> None:
        self._tree = tree
        self._folder = f"{_OPEN}/{name}"
        self._receipt = f"{_RECEIPTS}/{name}"
        self._manifest = f"{self._folder}/manifest"
        self._undoing = f"{self._folder}/undoing"

    @classmethod
    def of(cls, tree: Tree, tenant: str, key: str) -> "Journal":
        return cls(tree, hashlib.sha256(json.dumps([tenant, key]).encode()).hexdigest()[:32])

    def applied(self) -> list[Entry] | None:
        """The plan's entries if it has a receipt, or else None."""
        return self._entries(self._receipt)

    def apply(self, steps: Sequence[Step]) -> list[Entry]:
        """Stage the plan and finish it. Raises `InvalidInput` if everything was left as it was."""
        try:
            self._stage(steps)
        except OSError as error:
            problem = f"It could not be written to {_HOME}: {error.strerror}."
            with suppress(OSError):
                self._discard()
        else:
            problem = self.settle()
        if entries := self.applied():
            return entries
        raise InvalidInput(f"The plan was not applied. {problem}")

    def _stage(self, steps: Sequence[Step]) -> None:
        tree = self._tree
        entries = []
        with suppress(FileExistsError):
            tree.write(f"{_HOME}/.gitignore", b"*\n")
        with tree.folder(self._folder, create=True) as folder:
            os.fchmod(folder, 0o700)
        self._prune()
        for number, (path, before, after, _) in enumerate(steps):
            if before:
                tree.write(self._copy(number, "old"), before.data, before.status)
            if after is not None:
                tree.write(self._copy(number, "new"), after, before.status if before else None)
            absent = [str(each) for each in PurePosixPath(path).parents if not (tree.root / each).exists()]
            versions = before and version_of(before.data), None if after is None else version_of(after)
            entries.append(Entry(path, *versions, absent))
        tree.write(f"{self._manifest}.part", json.dumps(entries).encode())
        tree.write(self._seal(f"{self._manifest}.part"), b"")
        tree.move(f"{self._manifest}.part", self._manifest)

    def _seal(self, manifest: str) -> str:
        """The name of a marker that ties a manifest to its inode, which no copy keeps.

        Without it, a cloned repository could bring a plan that nobody approved.
        """
        status = os.lstat(self._tree.root / manifest)
        return f"{self._folder}/seal-{status.st_ino}-{status.st_mtime_ns}"

    def settle(self) -> str:
        """Finish the plan, or undo it and say why."""
        problem = ""
        if entries := self._entries(self._manifest):
            if not self._has(self._seal(self._manifest)):
                raise ConfigError(
                    f"{self._folder} holds an unfinished plan that was copied from elsewhere. "
                    "Check the files that its manifest names, then delete that folder."
                )
            problem = "It was being undone." if self._has(self._undoing) else self._forward(entries)
            if problem:
                with suppress(FileExistsError):
                    self._tree.write(self._undoing, b"")
                self._back(entries)
            else:
                self._tree.move(self._manifest, self._receipt)
        self._discard()
        return problem

    def _forward(self, entries: Sequence[Entry]) -> str:
        for number, entry in enumerate(entries):
            if self._moved(number, entry):
                continue
            if not self._is_at(entry.path, entry.before):
                return f"{entry.path} has changed. Read it, and propose again."
            try:
                if entry.after is None:
                    self._tree.move(entry.path, self._copy(number, "gone"))
                else:
                    self._tree.move(self._copy(number, "new"), entry.path)
            except OSError as error:
                return f"{entry.path} could not be changed: {error.strerror}."
        return ""

    def _back(self, entries: Sequence[Entry]) -> None:
        """Undo the moves that were made. A file that somebody has written since is left alone."""
        for number, entry in reversed(list(enumerate(entries))):
            if self._moved(number, entry) and self._is_at(entry.path, entry.after):
                if entry.before is None:
                    self._tree.move(entry.path, self._copy(number, "gone"))
                elif self._has(self._copy(number, "old")):
                    self._tree.move(self._copy(number, "old"), entry.path)
            for parent, name in map(os.path.split, entry.folders):
                with suppress(OSError), self._tree.folder(parent) as folder:
                    os.rmdir(name, dir_fd=folder)

    def _moved(self, number: int, entry: Entry) -> bool:
        if entry.after is None:
            return self._has(self._copy(number, "gone"))
        return not self._has(self._copy(number, "new"))

    def _is_at(self, path: str, version: str | None) -> bool:
        try:
            stored = self._tree.read(self._tree.locate(path, follow=False))
        except InvalidInput:  # it has become a link or a folder, say
            return False
        return version == (stored and version_of(stored.data))

    def _copy(self, number: int, kind: str) -> str:
        return f"{self._folder}/{number}.{kind}"

    def _has(self, path: str) -> bool:
        return os.path.lexists(self._tree.root / path)

    def _entries(self, path: str) -> list[Entry] | None:
        stored = self._tree.read(path)
        return [Entry(*each) for each in json.loads(stored.data)] if stored else None

    def _discard(self) -> None:
        # The manifest goes first, or a staged file that was only deleted would look as if it had been moved.
        if self._has(self._manifest):
            self._tree.move(self._manifest, f"{self._manifest}.part")
        with self._tree.folder(_OPEN) as folder:
            shutil.rmtree(os.path.basename(self._folder), dir_fd=folder)

    def _prune(self) -> None:
        with self._tree.folder(_RECEIPTS, create=True) as folder, os.scandir(folder) as receipts:
            for each in receipts:
                if each.stat(follow_symlinks=False).st_mtime < time.time() - KEEP_RECEIPTS:
                    os.unlink(each.name, dir_fd=folder)
