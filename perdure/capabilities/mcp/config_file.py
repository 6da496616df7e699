"""Reads the JSON files in which editors and desktop assistants keep their MCP servers.

The programs agree on little more than `command`, `args`, `env` and `url`. Keys that are unknown here are
passed over, as each program has its own. No message quotes a value, as these files often hold secrets.
"""

import os
import re
import shlex
from io import StringIO
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from perdure import text
from perdure.kernel.core.errors import ConfigError

MAX_BYTES = 2**20

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_EDITORS_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo", ".kiro")
"""A file in one of these belongs to the folder above."""


class _Entry(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True, coerce_numbers_to_str=True)

    type: str = Field("", validation_alias=AliasChoices("type", "transport", "transportType"))
    command: str | list[str] = ""
    args: list[str] = []
    env: dict[str, str | bool | None] = {}
    env_file: str = Field("", validation_alias="envFile")
    cwd: str = "."
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    allow: list[str] | None = Field(None, validation_alias=AliasChoices("includeTools", "tools"))
    exclude: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))
    disabled: bool = False
    enabled: bool = True


class ServersFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        folder = self.path.absolute().parent
        self._project = folder.parent if folder.name in _EDITORS_FOLDERS else folder
        self._entries = self._read()

    def _read(self) -> dict[str, Any]:
        whole = self._parse()
        if isinstance(whole, dict):
            whole = whole if "mcpServers" in whole or "mcp" not in whole else whole["mcp"]
        servers = whole.get("mcpServers", whole.get("servers")) if isinstance(whole, dict) else None
        if not isinstance(servers, dict):
            raise ConfigError(
                f'{self.path} names no servers. It should hold {{"mcpServers": {{"name": ...}}}}.'
            )
        return servers

    def _parse(self) -> Any:
        try:
            import json5  # editors allow comments and trailing commas
        except ImportError:
            raise ConfigError("MCP needs the package json5. Install Perdure with its [mcp] extra.") from None

        source = self._text_of(self.path)
        try:
            return json5.loads(source, allow_duplicate_keys=False)
        except (ValueError, RecursionError) as error:
            why = str(error).replace("<string>:", "line ")
            raise ConfigError(f"{self.path} is not valid JSON: {why}") from None

    def _text_of(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes. Put the servers in a file of their own.")
        decoded = text.decode(data)
        if decoded is None or (decoded.is_guess and not decoded.text.isascii()):
            raise ConfigError(f"{path} is not UTF-8, and its encoding is uncertain. Save it as UTF-8.")
        return decoded.text

    def enabled(self) -> list[str]:
        return [name for name in self._entries if (entry := self._entry(name)).enabled and not entry.disabled]

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise ConfigError(f"{self.path} has no server {name!r}. Choose from {list(self._entries)}.")
        given = self._entries[name]
        if not isinstance(given, dict):
            raise ConfigError(f"The server {name} in {self.path} must be an object, with a command or a url.")
        try:
            return _Entry.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise ConfigError(
                f"The server {name} in {self.path} is wrong in {error['loc'][0]}: {error['msg']}."
            ) from None

    def options(self, name: str) -> dict[str, Any]:
        """The arguments of `MCP` for one server."""
        entry = self._entry(name)
        if bool(entry.command) == bool(entry.url):
            raise ConfigError(f"The server {name} in {self.path} needs either a command or a url.")
        return {
            **(self._remote(name, entry) if entry.url else self._local(name, entry)),
            "prefix": re.sub(r"[^A-Za-z0-9_-]", "_", name)[:30] + "_",
            "allow": None if entry.allow == ["*"] else entry.allow,
            "exclude": entry.exclude,
        }

    def _remote(self, name: str, entry: _Entry) -> dict[str, Any]:
        url = self._expanded(name, entry.url).strip()
        headers = {key: self._expanded(name, value).strip() for key, value in entry.headers.items()}
        return {
            "url": url,
            "headers": headers,
            "sse": entry.type.lower() == "sse" if entry.type else url.partition("?")[0].endswith("/sse"),
            # As in the programs that write these files, a server with no credentials may ask for a sign-in.
            "oauth": not headers,
        }

    def _local(self, name: str, entry: _Entry) -> dict[str, Any]:
        words = entry.command
        if isinstance(words, str):  # some programs take a whole command line, and a path may have spaces
            is_line = not entry.args and not re.search(r"[\\/]", words.split()[0] if words.strip() else "")
            try:
                words = shlex.split(words) if is_line else [words.strip()]
            except ValueError:
                raise ConfigError(f"The command of {name} in {self.path} has an unclosed quote.") from None
        env = self._env_file(name, entry.env_file) if entry.env_file else {}
        for key, value in entry.env.items():
            if value is None:
                env.pop(key, None)
            else:
                env[key] = str(value).lower() if isinstance(value, bool) else self._expanded(name, value)
        return {
            "command": [self._expanded(name, word) for word in (*words, *entry.args)],
            "env": env,
            "cwd": self._located(name, entry.cwd),
        }

    def _env_file(self, name: str, path: str) -> dict[str, str]:
        from dotenv import dotenv_values

        values = dotenv_values(stream=StringIO(self._text_of(self._located(name, path))))
        return {key: value for key, value in values.items() if value is not None}

    def _located(self, name: str, path: str) -> Path:
        return self._project / os.path.expanduser(self._expanded(name, path))

    def _expanded(self, name: str, value: str) -> str:
        known = {"workspaceFolder": str(self._project), "userHome": os.path.expanduser("~")}

        def variable(found: re.Match[str]) -> str:
            key, has_default, default = found[1].removeprefix("env:").partition(":-")
            if key.startswith("input:"):  # an editor would ask for it
                key = re.sub(r"\W", "_", key.removeprefix("input:")).upper()
            if value := known.get(key) or os.environ.get(key):
                return value
            if not has_default:
                raise ConfigError(f"The server {name} in {self.path} needs the variable {key}. Set it.")
            return default

        return _REFERENCE.sub(variable, value)
