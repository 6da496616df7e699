"""Reads a file that must lie inside a folder. These functions block.

The folder's contents may come from a tenant or a model, so a link in it can lead anywhere, and can change
between a check and a read. Each path is therefore resolved first, and checked again once the file is open.
"""

import os
import re
import stat
import time
from pathlib import Path

from perdure.kernel.tools.sandbox import PRIVATE
from perdure.text import decode

_TERMINAL_CODES = re.compile(r"\x1b\[[\d;]*[mK]|[\0\x1a]")


class Unreadable(Exception):
    """A file cannot be used. The message completes a sentence that begins with the file's name."""


def confined(root: Path, path: Path) -> Path:
    """Where `path` leads, if an agent that is given `root` may go there. `root` has its links resolved."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise Unreadable("leads out of the folder")
    if PRIVATE in map(str.casefold, real.relative_to(root).parts):
        raise Unreadable(f"is in {PRIVATE}, which is closed to agents")
    return real


def why_refused(root: Path, path: Path) -> str:
    """Why `confined` refuses the path, or "" if it does not."""
    try:
        confined(root, path)
    except Unreadable as error:
        return str(error)
    return ""


def bytes_inside(root: Path, path: Path, limit: int) -> bytes:
    """The bytes of a regular file under `root`, of up to `limit`. Raises `Unreadable`."""
    try:
        real = confined(root, path)
        if not stat.S_ISREG(real.stat().st_mode):
            raise Unreadable("is not a file")
        with open(real, "rb") as file:
            # A link may have been put in its way between the check and the opening.
            if real != real.resolve() or not os.path.samestat(os.fstat(file.fileno()), real.lstat()):
                raise Unreadable("was replaced while it was read")
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > limit:
        raise Unreadable(f"is over {limit // 2**20} MB")
    return data


def decoded(data: bytes) -> str:
    """A file's text, without the NULs, colour codes and end marks that come from a terminal."""
    found = decode(data)
    if found is None:
        raise Unreadable("is not text")
    return _TERMINAL_CODES.sub("", found.text)


def encoding_warning(data: bytes) -> str:
    """What to say after a text file's name if its encoding is a guess, or else nothing."""
    found = decode(data)
    return found.warning if found else ""


def printable_name(path: Path, root: Path) -> str:
    """The path from `root`, in a form that can be stored and logged whatever bytes it has."""
    name = path.relative_to(root).as_posix()
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def is_visible(name: str) -> bool:
    """False for hidden files, Office's lock files and the folders that tools generate."""
    return not name.startswith((".", "~$")) and name not in ("node_modules", "__pycache__", "__MACOSX")


def stamp(path: Path) -> tuple[int, ...]:
    """A value that changes whenever the file's contents may have, and that costs no read."""
    try:
        found = path.stat()
    except OSError:
        return (time.time_ns(),)
    # File times are coarse, so a file that has just been written can change again and keep them.
    # The coarsest, on FAT, go in steps of two seconds.
    if abs(time.time() - found.st_ctime) < 2:
        return (time.time_ns(),)
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
