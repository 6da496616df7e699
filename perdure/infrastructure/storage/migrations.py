"""Finds a backend's numbered SQL files. A database's version is the number of migrations that it has had."""

from fnmatch import fnmatch
from importlib.resources import files
from itertools import groupby

from perdure.kernel.core.errors import ConfigError


def scripts(package: str) -> list[str]:
    """The SQL of each migration, in order. Files whose names begin with the same four digits make up one."""
    folder = files(package) / "migrations"
    # A file browser or an editor may leave files of its own there, which would shift every number.
    names = sorted(file.name for file in folder.iterdir() if fnmatch(file.name, "[0-9]*.sql"))
    groups = groupby(names, key=lambda name: name[:4])
    return ["\n".join((folder / name).read_text("utf-8") for name in group) for _, group in groups]


def behind(database: str) -> ConfigError:
    """The error for a database that lacks a migration which this process may not apply."""
    return ConfigError(f"{database} needs a migration, and the setting migrate is off. Run: perdure migrate")


def pending(package: str, version: int, database: str) -> list[tuple[int, str]]:
    """The scripts that a database at `version` still needs, each with the version that it leads to."""
    known = scripts(package)
    if version > len(known):
        raise ConfigError(
            f"{database} was written by a newer Perdure: its schema is version {version}, and this one "
            f"knows {len(known)}. Upgrade Perdure. The database was not changed."
        )
    return list(enumerate(known, 1))[version:]
