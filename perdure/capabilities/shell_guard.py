"""Keeps one shell command from secrets and from Git's controls. All of this blocks.

Before the command, the root is searched for what the sandbox must hide or make read-only. A sandbox cannot
guard a name that is not there yet. So after the command the root is searched again, and each control of Git's
that it made is renamed. A note in the root says what was there before, so that the next command does this
if the worker dies first, and so that one command does not take another's work for the user's.
"""

import json
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from perdure.capabilities import git
from perdure.capabilities.files.tree import Tree
from perdure.capabilities.private_files import LINKED, PrivateFiles, real
from perdure.kernel.core.errors import NotExecuted
from perdure.kernel.tools.sandbox import PRIVATE

GRACE_SECONDS = 60
"""The seconds beyond its timeout for which a command may still be running or being looked over."""


@dataclass
class _Found:
    secrets: set[Path] = field(default_factory=set)
    repositories: set[Path] = field(default_factory=set)
    linked: set[Path] = field(default_factory=set)
    """The secrets that only a link marks as such."""
    unlisted: set[Path] = field(default_factory=set)
    """Folders that could not be searched. A command could unlock them."""


class Guard:
    """What one command may not see or change. Making it searches the root."""

    def __init__(self, root: Path, private: PrivateFiles, guards_git: bool, seconds: float) -> None:
        self._root = root
        self._private = private
        self._guards_git = guards_git
        self._notes = root / PRIVATE / "commands"
        self._note = self._notes / f"{secrets.token_hex(8)}.json"
        self._stale: list[Path] = []
        self._before: set[str] = set()
        self._repositories: set[Path] = set()
        # A command that ends during the search takes its note away.
        earlier = list(self._read_notes())
        private.make_absent()
        found = self._search()
        if root in found.unlisted:
            raise NotExecuted("The workspace cannot be listed. Its permissions must be mended.")
        self._unlisted = found.unlisted
        self.hidden = sorted(private.known | found.secrets | found.linked | found.unlisted)
        self._remember(found.linked - private.remembered)
        self.read_only: list[Path] = []
        if guards_git:
            self._protect_controls(found.repositories, [*earlier, *self._read_notes()])
            self._write_note(time.time() + seconds + GRACE_SECONDS)

    def _protect_controls(self, repositories: set[Path], notes: list[tuple[float, set[str]]]) -> None:
        """Note which of Git's controls are the user's own, and make those read-only."""

        def is_users(path: Path) -> bool:
            try:
                changed = path.lstat().st_ctime
            except OSError:
                return False
            return all(_identity(path) in before or changed > until for until, before in notes)

        self._repositories = set(filter(is_users, repositories))
        controls = list(filter(is_users, self._controls()))
        self._before = set(map(_identity, controls))
        inside = {each for each in map(real, controls) if each.is_relative_to(self._root)}
        self.read_only = sorted(each for each in inside if inside.isdisjoint(each.parents))

    def _controls(self) -> set[Path]:
        """The paths that make Git run programs for the user's repositories.

        A repository that a command made is not read, as its settings could name anything.
        """
        named = [each for repository in self._repositories for each in git.controls(repository)]
        named += git.controls_above(self._root.parent)
        plain = {Path(os.path.normpath(each)) for each in named} | set(map(real, named))
        return {each for each in plain if each.is_relative_to(self._root)}

    def disable_new_controls(self) -> list[str]:
        """Rename the controls that the command made, and give their paths from the root."""
        if not self._guards_git:
            return []
        found = self._search(unlock=True)
        new = {each for each in found.repositories | self._controls() if _identity(each) not in self._before}
        renamed = []
        # The deepest go first, while their paths still lead to them.
        for path in sorted(new, reverse=True):
            # What appears in a folder that was read-only is the user's work, such as a new submodule.
            if os.path.lexists(path) and not any(each in path.parents for each in self.read_only):
                renamed += self._disable(path, path in found.repositories)
        for note in (self._note, *self._stale):
            with suppress(OSError):
                note.unlink()
        return renamed

    def _disable(self, path: Path, is_repository: bool) -> list[str]:
        inside = [each for each in (*reversed(path.parents), path) if self._root in each.parents]
        # Nothing is renamed through a link, which may lead out of the root.
        if link := next(filter(os.path.islink, inside), None):
            return [self._rename(link)]
        renamed: list[str] = []
        if is_repository and path.is_dir():
            _unlock(path)
            heads = [path / name for name in os.listdir(path) if name.casefold() == "head"]
            renamed += map(self._rename, heads)
        return renamed if is_repository and not git.is_dot_git(path.name) else [self._rename(path)]

    def _rename(self, path: Path) -> str:
        _unlock(path.parent)
        name = path.relative_to(self._root).as_posix()
        Tree(self._root).move(name, f"{name}.disabled-{secrets.token_hex(4)}")
        return name

    def _search(self, unlock: bool = False) -> _Found:
        found = _Found()
        ahead = [str(self._root)]
        private = str(self._root / PRIVATE)
        while ahead:
            folder = ahead.pop()
            if not os.access(folder, os.R_OK | os.X_OK):
                if not unlock or Path(folder) in self._unlisted:
                    found.unlisted.add(Path(folder))
                    continue
                _unlock(Path(folder))
            try:
                with os.scandir(folder) as listing:
                    entries = list(listing)
            except OSError:  # it has gone, or lies too deep for any path to reach
                continue
            if git.is_repository([entry.name for entry in entries]):
                found.repositories.add(Path(folder))
            for entry in entries:
                if entry.name.startswith("."):
                    self._classify(Path(entry.path), found)
                if entry.is_dir(follow_symlinks=False) and entry.path != private:
                    ahead.append(entry.path)
        return found

    def _classify(self, path: Path, found: _Found) -> None:
        if path.name.casefold() == PRIVATE or self._private.is_env_file(path):
            if self._root in real(path).parents:
                (found.linked if path.is_symlink() else found.secrets).add(real(path))
        elif git.is_dot_git(path.name):
            found.repositories.add(path)

    def _read_notes(self) -> Iterator[tuple[float, set[str]]]:
        """For each note: the time by which its command had ended, and the controls from before it."""
        for path in self._notes.glob("*.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                note = json.loads(path.read_bytes())
                if note["root"] == self._root_identity():  # or it came in a copy of the folder
                    if note["until"] < time.time():
                        self._stale.append(path)
                    yield note["until"], set(note["before"])

    def _write_note(self, until: float) -> None:
        note = {"root": self._root_identity(), "until": until, "before": sorted(self._before)}
        self._append(self._note, json.dumps(note))

    def _remember(self, linked: set[Path]) -> None:
        for path in linked:
            self._append(self._root / LINKED, json.dumps(str(path.relative_to(self._root))))

    def _append(self, file: Path, line: str) -> None:
        if os.access(self._root, os.W_OK):  # where we cannot write, neither can the command
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._notes / ".gitignore").write_text("*\n")
            with open(file, "a", encoding="ascii") as opened:
                opened.write(f"{line}\n")

    def _root_identity(self) -> str:
        return f"{self._root} {self._root.stat().st_ino}"


def _identity(path: Path) -> str:
    """A control's path with its target, since a link that leads somewhere else is another control."""
    return f"{path}\0{real(path)}"


def _unlock(folder: Path) -> None:
    """Give a folder its owner's permissions back. A command may remove them to hide what it holds."""
    with suppress(OSError):
        mode = folder.lstat().st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            folder.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
