"""Reading a file that must lie inside a folder. These functions block."""

import os
import re
import stat
import time
from pathlib import Path

from perdure.capabilities.decoding import encoding_of, text_of
from perdure.kernel.tools.sandbox import PRIVATE

_COLOURS = re.compile(r"\x1b\[[\d;]*[mK]")


class Unreadable(Exception):
    """Its text completes a sentence that begins with the file's name."""


def confined(root: Path, path: Path) -> Path:
    """Where `path` leads, if an agent that is given `root` may go there. `root` has its links resolved."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise Unreadable("leads out of the folder")
    if PRIVATE in map(str.casefold, real.relative_to(root).parts):
        raise Unreadable(f"is in {PRIVATE}, which is closed to agents")
    return real


def barred(root: Path, path: Path) -> str:
    """Why `confined` refuses it, or nothing."""
    try:
        confined(root, path)
    except Unreadable as error:
        return str(error)
    return ""


def bytes_inside(root: Path, path: Path, limit: int) -> bytes:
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
    """Without the stray zeros and colour codes that come with text pasted from a terminal."""
    text = text_of(data)
    if text is None and data.count(0) <= len(data) / 20:
        rest = data.replace(b"\0", b"")
        text = text_of(rest) if encoding_of(rest) == "utf-8" else None
    if text is None:
        raise Unreadable("is not text")
    return _COLOURS.sub("", text.lstrip("\ufeff").replace("\0", ""))


def shown(path: Path, root: Path) -> str:
    """A name that can be stored and logged, whatever bytes the file's has."""
    name = path.relative_to(root).as_posix()
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def visible(name: str) -> bool:
    """Leaves out hidden files, Office's lock files and what tools generate."""
    return not name.startswith((".", "~$")) and name not in ("node_modules", "__pycache__", "__MACOSX")


def stamp(path: Path) -> tuple[int, ...]:
    """While it stays the same, so does what `bytes_inside` gives."""
    try:
        found = path.stat()
    except OSError:
        return (time.time_ns(),)
    # File times are coarse, so a file that has just been written can change again and keep them.
    if abs(time.time() - found.st_ctime) < 2:
        return (time.time_ns(),)
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
