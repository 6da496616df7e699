"""The files that make Git run a program, which it would do outside any sandbox. These functions block.

They are all of a repository's own folder, and whatever its settings or its hooks' links lead to.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from perdure.capabilities.private_files import is_within, real

MAX_CONFIG = 2**20
"""The bytes that are read of a file of settings. Real ones have a few thousand."""

_PATH_SETTING = re.compile(
    r"^[ \t]*(?:\[.*?\][ \t]*)?(hookspath|fsmonitor|path)[ \t]*=((?:\"[^\"\n]*\"|[^\"#;\n])*)",
    re.IGNORECASE | re.MULTILINE,
)
_SWITCHES = ("", "true", "false", "yes", "no", "on", "off", "1", "0")
_HEAD = re.compile(r"ref:|[0-9a-fA-F]{40}")


def is_dot_git(name: str) -> bool:
    return name.casefold() == ".git"


def is_repository(names: Collection[str]) -> bool:
    """Whether Git takes a folder with these names for a repository's own, whatever that is called."""
    folded = {name.casefold() for name in names}
    return "head" in folded and ({"objects", "refs"} <= folded or "commondir" in folded)


def controls_above(folder: Path) -> Iterator[Path]:
    """The `controls` of each repository that holds this folder, and the user's own settings."""
    yield from _user_configs()
    for each in (folder, *folder.parents):
        if os.path.lexists(each / ".git"):
            yield from controls(each / ".git")
        if os.path.lexists(each / "HEAD") and is_repository(_names(each)):
            yield from controls(each)


def controls(repository: Path) -> Iterator[Path]:
    """For a `.git` or a bare repository: itself and the paths that it leads Git to. They need not exist."""
    work_tree = repository.parent if is_dot_git(repository.name) else repository
    own = _pointed_to(repository, "gitdir:") or repository
    common = _pointed_to(own / "commondir", "") or own
    yield from (repository, own, common)
    hooks = [common / "hooks"]
    read = set[Path]()
    configs = [common / "config", own / "config.worktree", *_user_configs()]
    for config in configs:
        if real(config) in read:
            continue
        read.add(real(config))
        yield config
        for name, given in _PATH_SETTING.findall(_text(config).replace("\\\n", "")):
            value = os.path.expanduser(given.strip().replace('"', ""))
            if name.lower() == "path":  # of an [include]
                configs.append(config.parent / value)
            elif name.lower() == "hookspath" and value:
                hooks.append(work_tree / value)
            elif value.lower() not in _SWITCHES:  # a command, and perhaps its script
                yield from (work_tree / word for word in value.split())
    for folder in hooks:
        # Husky's hooks are in .husky/_, and run the scripts beside that folder.
        yield folder.parent if folder.name == "_" else folder
        yield from (real(folder / name) for name in _names(folder) if os.path.islink(folder / name))


def would_control(path: Path, content: str) -> bool:
    """Whether writing this to a path with no links in it could make Git run a program."""
    if any(map(is_dot_git, path.parts)):
        return True
    if path.name.casefold() == "head" and _HEAD.match(content):  # it would make its folder a repository
        return True
    return any(is_within(path, real(each)) for each in controls_above(path.parent))


def _user_configs() -> list[Path]:
    """The user's and the system's Git settings. A relative hooksPath there applies to every repository."""
    home = Path(os.path.expanduser("~"))
    xdg = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    return [home / ".gitconfig", xdg / "git/config", Path("/etc/gitconfig")]


def _pointed_to(file: Path, prefix: str) -> Path | None:
    target = _text(file).removeprefix(prefix).strip()
    return file.parent / target if target else None


def _text(file: Path) -> str:
    with suppress(OSError):
        if file.is_file():
            with open(file, "rb") as opened:
                return os.fsdecode(opened.read(MAX_CONFIG)).replace("\0", "")
    return ""


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
