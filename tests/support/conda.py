"""Programs from conda-forge, installed into a cache folder on first use."""

import asyncio
import functools
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perdure-tests"


class InstallError(Exception):
    pass


def programs(prefix, *specs):
    """The `bin` folder of a prefix that holds these packages."""
    if error := _ensure(prefix, specs):
        raise InstallError(f"Could not install {', '.join(specs)} from conda-forge:\n{error}")
    return prefix / "bin"


@functools.cache
def _ensure(prefix, specs):
    """What went wrong, if anything. Remembered, so that an offline machine waits only once."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # A conda prefix cannot be moved into place, so a marker tells a whole install from an interrupted one.
    marker = prefix / "installed"
    with FileLock(f"{prefix}.lock"):
        if not marker.exists():
            # In a process of its own, because the caller's event loop may be running.
            command = [sys.executable, "-P", __file__, prefix, *specs]
            done = subprocess.run(command, capture_output=True, text=True, umask=0o022)
            if done.returncode:
                return done.stderr[-1000:] or f"exit status {done.returncode}"
            marker.touch()
    return None


async def _install(prefix, *specs):
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
