"""Numbered SQL files, of which a database has had the first so many."""

from importlib.resources import files

from perdure.kernel.core.errors import ConfigError


def scripts(package: str) -> list[str]:
    folder = files(package) / "migrations"
    return [file.read_text("utf-8") for file in sorted(folder.iterdir(), key=lambda file: file.name)]


def pending(package: str, version: int, database: str) -> list[tuple[int, str]]:
    """The scripts that a database at `version` still needs, each with the version that it leads to."""
    known = scripts(package)
    if version > len(known):
        raise ConfigError(
            f"{database} was written by a newer Perdure: its schema is version {version}, and this one "
            f"knows {len(known)}. Upgrade Perdure. The database was not changed."
        )
    return list(enumerate(known, 1))[version:]
