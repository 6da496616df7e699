"""`.env`, whose variables stand in for those that the environment lacks."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from perdure.infrastructure.config import project
from perdure.kernel.core.errors import ConfigError
from perdure.text import Decoded, decode

if TYPE_CHECKING:
    from dotenv.parser import Binding

ENV_FILE = ".env"
URL_VARIABLE = "PERDURE_URL"
MAX_BYTES = 2**20
"""Real files of settings have a few thousand bytes. One this large is another file under that name."""
_CURLY = "\u201c\u201d\u2018\u2019\u201e"
_EMPTY = Decoded("", "utf-8", is_guess=False)
_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)


class _Entry(NamedTuple):
    value: str
    file: Path
    line: int
    fault: str = ""


def project_folders() -> list[Path]:
    """The folders from the working one up to the project's, which is the last."""
    folders = project.folders_upwards()
    # Where nothing marks a project, a `.env` that chooses the database must still hold for its subfolders.
    for marks_project in (project.is_project, _may_choose_database):
        for index, folder in enumerate(folders):
            if marks_project(folder):
                return folders[: index + 1]
    return folders[:1]


def _may_choose_database(folder: Path) -> bool:
    path = folder / ENV_FILE
    try:
        return URL_VARIABLE in map(str.upper, _parse(read(path), path, {}))
    except ConfigError:
        return os.path.lexists(path)


class Environment:
    """The process's variables, and beneath them those of each `.env` in `project_folders`, nearest first.

    A file may be the host application's, so a line is at fault only when its variable is asked for.
    """

    def __init__(self) -> None:
        self.folders = project_folders()
        self.unreadable: list[str] = []
        """What is wrong with each file that had to be left out."""
        self._entries: dict[str, _Entry] = {}
        for folder in reversed(self.folders):
            path = folder / ENV_FILE
            try:
                self._entries = _parse(read(path), path, self._entries)
            except ConfigError as error:
                self.unreadable.append(str(error))

    def get(self, name: str) -> str:
        """The value of a variable, or "" if it is unset. Raises `ConfigError` if its line cannot be read."""
        if value := os.environ.get(name, "").strip():
            return value
        entry = self._entries.get(name)
        if entry and entry.fault:
            raise ConfigError(entry.fault)
        return entry.value.strip() if entry else ""

    def names(self, prefix: str) -> list[str]:
        """The variables that are set and begin with `prefix`, in upper or lower case."""
        return [
            name
            for name in {*os.environ, *self._entries}
            if name.upper().startswith(prefix) and self.get(name)
        ]

    def variables(self) -> list[tuple[str, str]]:
        """Every name and value, with those of a `.env` that the process overrides."""
        return [*os.environ.items(), *((name, entry.value) for name, entry in self._entries.items())]

    def place_of(self, name: str) -> tuple[Path, int] | None:
        """The `.env` and the line that give this variable its value, if one does."""
        entry = self._entries.get(name)
        return (entry.file, entry.line) if entry and entry.value.strip() == self.get(name) else None

    def export(self) -> None:
        """Add the variables to `os.environ`, for a program that owns its process. One that is set stays."""
        if faults := [entry for entry in self._entries.values() if entry.fault]:
            raise ConfigError(min(faults, key=lambda entry: entry.line).fault)
        for name, entry in self._entries.items():
            if entry.value and not os.environ.get(name, "").strip():
                os.environ[name] = entry.value


def is_garbled(value: str, file: Decoded) -> bool:
    """Whether a value may differ from what was typed. A password must not depend on a guessed encoding."""
    return "\ufffd" in value or (file.is_guess and not value.isascii())


def read(path: Path) -> Decoded:
    """The text of a file of settings, which is empty if there is no such file."""
    try:
        if path.is_dir() and path.name == ENV_FILE:  # a common name for a virtual environment
            return _EMPTY
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        if path.is_symlink():
            raise ConfigError(f"{path} cannot be read: it is a link to nothing. Mend or remove it.") from None
        return _EMPTY
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Mend or remove it.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is too large: the limit is {MAX_BYTES:,} bytes.")
    decoded = decode(data)
    if decoded is None or _is_mixed(data, decoded):
        raise ConfigError(f"{path} is not text in one encoding. Save it as UTF-8.")
    return decoded._replace(text=decoded.text.removesuffix("\x1a"))  # `copy a+b` on Windows ends a file so


def _is_mixed(data: bytes, file: Decoded) -> bool:
    """Whether part of a file is UTF-16 and part is not. On Windows, `>>` in two shells makes such a file."""
    if file.encoding.startswith("utf-16"):
        # The other part is read as nonsense, which hides its variables. Its line ends or odd length show it.
        return b"\r\n" in data or "\ufffd" in file.text or "\0" in file.text
    return "\0" in file.text


def _parse(file: Decoded, path: Path, above: dict[str, _Entry]) -> dict[str, _Entry]:
    """The entries of this file, over those of the files `above` it."""
    if not file.text:
        return above
    from dotenv.variables import Variable, parse_variables

    entries = dict(above)
    known = {name: value for name, value in os.environ.items() if value}
    scope = {name: entry.value for name, entry in above.items()} | known
    for line, (key, value, (source, _), failed) in _bindings(file.text):
        # The line is never quoted, as it may hold a secret.
        place = f"{path}, line {line},"
        if key is None or value is None or failed or not _NAME.fullmatch(key):
            fault = f"{place} cannot be read. Write NAME=value, and close quotes."
            # An open quote swallows the lines up to the next one. Their variables must not pass for unset.
            for each in source.strip().split("\n"):
                meant = _NAME.search(each.strip().removeprefix("export ").removeprefix("set "))
                if not each.lstrip().startswith("#"):
                    entries[meant[0] if meant else ""] = _Entry("", path, line, fault)
        elif value and value[0] in _CURLY and value[-1] in _CURLY:
            entries[key] = _Entry("", path, line, f'{key} in {place} has curly quotes. Use straight ones: ".')
        elif is_garbled(value, file):
            entries[key] = _Entry("", path, line, f"{key} in {place} is not UTF-8. Save the file as UTF-8.")
        else:
            fault = ""
            if not source.partition("=")[2].lstrip().startswith("'"):
                atoms = list(parse_variables(value))
                used = {atom.name for atom in atoms if isinstance(atom, Variable)} - known.keys()
                fault = max((entries[name].fault for name in used if name in entries), default="")
                needed = [each.name for each in atoms if isinstance(each, Variable) and each.default is None]
                # An empty PERDURE_URL would quietly mean a SQLite file.
                if key.upper().startswith("PERDURE_") and (unset := [n for n in needed if not scope.get(n)]):
                    fault = (
                        fault or f"{key} in {place} uses {unset[0]}, which is unset. Set it, above that line."
                    )
                value = "".join(atom.resolve(scope) for atom in atoms)
            if key in above and not (value or fault):  # an empty variable counts as unset
                continue
            scope[key] = known.get(key, value)
            # Under an ASCII locale, the environment takes other characters only as their bytes.
            entries[key] = _Entry(os.fsdecode(value.encode(errors="surrogateescape")), path, line, fault)
    return entries


def _bindings(text: str) -> Iterator[tuple[int, "Binding"]]:
    """Each assignment, with the line that it starts on. Blank lines and comments are left out."""
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(text)):
        source, start = binding.original
        line = start + source[: len(source) - len(source.lstrip())].count("\n")
        if binding.error or binding.key is not None:
            yield line, binding
