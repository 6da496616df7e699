"""`perdure.toml` under a profile: its values, their `${VARIABLES}`, and the line of each mistake."""

import bisect
import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from perdure.infrastructure.config import env_file, project
from perdure.infrastructure.config.errors import KeyPath, dotted, explained, holds, merged, nearest
from perdure.kernel.core.errors import ConfigError

PROFILE = "PERDURE_PROFILE"

Table = TypeVar("Table", bound=BaseModel)

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(\w+)(?::-([^}]*))?\})?")
_PASTED = {
    "\u201c": "curly quotes",
    "\u201d": "curly quotes",
    "\u00a0": "a no-break space",
    "```": "a Markdown fence",
}


class ConfigFile:
    """The `perdure.toml` in the project's folder. A missing file is an empty one.

    Given no `environment`, it is the command line's, and first exports `.env`.
    """

    SECTIONS = ("agents", "defaults", "roles", "mcp", "a2a", "channels")
    """The keys that are declarations rather than settings."""

    def __init__(self, environment: env_file.Environment | None = None) -> None:
        self._environment = environment or env_file.Environment()
        if environment is None:
            self._environment.export()
        self.folder = self._environment.folders[-1]
        self.path = self.folder / project.CONFIG_FILE
        self.env_files = [(each / env_file.ENV_FILE).absolute() for each in self._environment.folders]
        file = env_file.read(self.path)
        self._text = file.text
        self._whole = _parse(self._text, self.path)
        if env_file.is_garbled(str(self._whole), file):
            raise ConfigError(f"{self.path} is not UTF-8, and its encoding is uncertain. Save it as UTF-8.")
        self._substituted: dict[str, str] = {}
        self.profile = self._environment.get(PROFILE)
        own = {key: value for key, value in self._whole.items() if key != "profiles"}
        self.values = merged(own, self._profile_values())

    def _profile_values(self) -> dict[str, Any]:
        profiles = self._whole.get("profiles", {})
        if not isinstance(profiles, dict) or not all(isinstance(each, dict) for each in profiles.values()):
            raise ConfigError(f"{self.place(('profiles',))} is wrong. Give each a table: [profiles.NAME].")
        if self.profile and self.profile not in profiles:
            advice = nearest(self.profile, profiles, "profiles")
            raise ConfigError(f"{self.path} has no profile {self.profile} (--profile or {PROFILE}). {advice}")
        return dict(profiles.get(self.profile, {}))

    def mentions(self, variable: str) -> bool:
        return any(found[1] == variable for found in _REFERENCE.finditer(self._text))

    def place(self, path: KeyPath) -> str:
        """The key with its file and line. One that is not there has the line of its table."""
        for size in range(len(path), 0, -1):
            for prefix in (("profiles", self.profile), ()):
                if holds(self._whole, key := (*prefix, *path[:size])):
                    return f"{dotted((*prefix, *path))} in {self.path} (line {_line(self._text, key)})"
        return f"{dotted(path)} in {self.path}"

    def expanded(self, value: Any, path: KeyPath = (), verbatim: Collection[str] = ()) -> Any:
        """The value with its variables filled in, except in the text of the keys that are `verbatim`.

        The paths of declared agents start at the file's folder, wherever the program was started.
        """
        if isinstance(value, dict):
            if path[:-1] == ("mcp",) and "command" in value and self.folder != Path():
                value = {"cwd": ".", **value}
            return {key: self.expanded(each, (*path, key), verbatim) for key, each in value.items()}
        if isinstance(value, list):
            return [self.expanded(each, (*path, index), verbatim) for index, each in enumerate(value)]
        if isinstance(value, str) and path[-1] not in verbatim:
            text = _REFERENCE.sub(lambda found: self._variable(found, path), value)
            return self._anchored(text, path)
        return value

    def _anchored(self, text: str, path: KeyPath) -> str:
        match path:
            case (
                (*_, "augments", "files" | "shell", "root")
                | (*_, "augments", "knowledge" | "skills", "path")
                | (*_, "augments", "shell", "readable", int())
                | ("mcp", _, "cwd" | "file")
            ):
                return project.anchored(text, self.folder)
        return text

    def _variable(self, found: re.Match[str], path: KeyPath) -> str:
        name, default = found[1], found[2]
        if found[0] == "$${":
            return "${"
        if name is None:
            raise ConfigError(
                f"{self.place(path)} is wrong. Write ${{NAME}}, ${{NAME:-default}}, or $${{ for a plain ${{."
            )
        if value := self._environment.get(name):
            self._substituted[value] = name
            return value
        if default is None:
            raise ConfigError(f"{self.place(path)} needs the variable {name}. Set it, or put it in .env.")
        return str(default)

    def masked(self, text: str) -> str:
        """The text with each variable's name in place of the value that was filled in for it."""
        if not self._substituted:
            return text
        values = "|".join(map(re.escape, sorted(self._substituted, key=len, reverse=True)))
        return re.sub(
            rf"(?<!\w)(?:{values})(?!\w)", lambda found: f"${{{self._substituted[found[0]]}}}", text
        )

    def checked(self, table: type[Table], values: Mapping[str, Any], settings: Collection[str]) -> Table:
        """`settings` are the keys that belong at the top of the file."""
        try:
            return table.model_validate(values)
        except ValidationError as error:
            raise explained(error, table, self.place, settings) from None


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path} cannot be read: it is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1 if found else -1]
        advice = next((f"That line has {name}." for sign, name in _PASTED.items() if sign in line), "")
        if not advice and "\\" in line:
            advice = "A Windows path needs 'single quotes'."
        raise ConfigError(f"{path} cannot be read: {error}. {advice or 'Mend or remove it.'}") from None


def _line(text: str, path: KeyPath) -> int:
    """tomllib keeps no positions, so this looks for the shortest start of the file that has the key."""
    lines = text.split("\n")

    def reaches(count: int) -> bool:
        for end in range(count, len(lines)):
            with suppress(tomllib.TOMLDecodeError):  # it ends inside a value of several lines
                return holds(tomllib.loads("\n".join(lines[:end])), path)
        return True

    return bisect.bisect_left(range(len(lines)), True, key=reaches)
