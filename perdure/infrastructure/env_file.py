"""`.env`, whose variables join the environment, where providers' SDKs and users' tools look for them."""

import io
import os
import re
import threading
from pathlib import Path
from typing import NamedTuple

from perdure.kernel.core.errors import ConfigError

ENV_FILE = ".env"
MAX_BYTES = 2**20
_CURLY = "\u201c\u201d\u2018\u2019\u201e"


class _Entry(NamedTuple):
    value: str
    line: int


_exported: dict[str, _Entry] = {}
_lock = threading.Lock()


def text_of(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        if path.is_dir() and path.name == ENV_FILE:  # a common name for a virtual environment
            return ""
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Mend or remove it.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is too large: the limit is {MAX_BYTES:,} bytes.")
    # Windows editors and PowerShell save with a byte order mark, or as UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def export() -> None:
    """A variable that is already set, and not empty, stays. What an earlier `.env` gave is taken back."""
    text = text_of(Path(ENV_FILE))
    with _lock:
        entries = _parse(text) if text else {}
        ours = {name for name in _exported if line_of(name)}
        for name in ours - entries.keys():
            del os.environ[name]
        _exported.clear()
        for name, entry in entries.items():
            if name in ours or not os.environ.get(name, "").strip():
                os.environ[name], _exported[name] = entry.value, entry


def line_of(name: str) -> int | None:
    """The line of `.env` from which this variable has its value, if it does."""
    entry = _exported.get(name)
    return entry.line if entry and os.environ.get(name) == entry.value else None


def _parse(text: str) -> dict[str, _Entry]:
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    entries: dict[str, _Entry] = {}
    known = {name: value for name, value in os.environ.items() if value and not line_of(name)}
    for key, value, (source, start), failed in parse_stream(io.StringIO(text)):
        line = start + source[: len(source) - len(source.lstrip())].count("\n")
        if key is None and not failed:
            continue
        # The line is never quoted, as it may hold a secret.
        if key is None or value is None or not re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII):
            raise ConfigError(f"{ENV_FILE}, line {line}, cannot be read. Write NAME=value, and close quotes.")
        if value and value[0] in _CURLY and value[-1] in _CURLY:
            raise ConfigError(f'{key} in {ENV_FILE}, line {line}, has curly quotes. Use straight ones: ".')
        if not source.partition("=")[2].lstrip().startswith("'"):
            scope = {name: entry.value for name, entry in entries.items()} | known
            value = "".join(atom.resolve(scope) for atom in parse_variables(value))
        # Under an ASCII locale, the environment takes other characters only as their bytes.
        entries[key] = _Entry(os.fsdecode(value.encode(errors="surrogateescape")), line)
    return {name: entry for name, entry in entries.items() if entry.value}
