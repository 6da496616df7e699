"""Installing into a cache folder, once for all the processes that test."""

import functools
import subprocess

from filelock import FileLock


@functools.cache
def install_once(prefix, *command):
    """What went wrong, if anything. Remembered, so that an offline machine waits only once."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # A conda prefix cannot be moved into place, so a marker tells a whole install from an interrupted one.
    marker = prefix / "installed"
    with FileLock(f"{prefix}.lock"):
        if not marker.exists():
            done = subprocess.run(command, capture_output=True, text=True, umask=0o022)
            if done.returncode:
                return done.stderr[-1000:] or f"exit status {done.returncode}"
            marker.touch()
    return None
