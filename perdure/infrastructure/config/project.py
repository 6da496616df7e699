"""The project's folder, which holds `perdure.toml`, `.env` and the default database.

A run's id is de-duplicated only within one database, so a script that found another database when it was
started from a subfolder would repeat its effects. Every folder of a project must lead to the same one.

Folders here are relative to the working folder (`.`, `..`, `../..`), which is also how messages name them.
"""

import os
import stat
from pathlib import Path

DATA_FOLDER = ".perdure"
CONFIG_FILE = "perdure.toml"


def folders_upwards() -> list[Path]:
    """The working folder and those above it, nearest first."""
    try:
        depth = len(Path.cwd().parents)
    except FileNotFoundError:  # the working folder has been deleted
        depth = 0
    folders = [Path()]
    for _ in range(depth):
        above = folders[-1] / ".."
        if _is_off_limits(above):
            break
        folders.append(above)
    return folders


def _is_off_limits(folder: Path) -> bool:
    """Anyone can put a `perdure.toml` in a shared folder such as /tmp, and that file names code to run."""
    try:
        mode = folder.stat().st_mode
    except PermissionError:
        return True
    return bool(mode & stat.S_ISVTX and mode & stat.S_IWOTH)


def is_project(folder: Path) -> bool:
    return (
        os.path.isdir(folder / DATA_FOLDER)
        or os.path.lexists(folder / CONFIG_FILE)
        or os.path.lexists(folder / "pyproject.toml")
    )


def anchored(path: str, folder: Path) -> str:
    """A path that a file in `folder` gives, as seen from the working folder."""
    if folder == Path() or not path or path.startswith("~"):
        return path
    return os.path.join(folder, path)
