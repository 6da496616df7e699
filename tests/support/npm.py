"""Programs from npm, installed into the cache folder on first use."""

import functools
import shutil
import subprocess

from filelock import FileLock

from tests.support.conda import CACHE
from tests.support.missing import missing


def package(name, version):
    """The folder of that package."""
    prefix = CACHE / "npm" / f"{name.replace('/', '-')}-{version}"
    if error := _ensure(prefix, f"{name}@{version}"):
        missing(f"Could not install {name} with npm: {error}")
    return prefix / "node_modules" / name


@functools.cache
def _ensure(prefix, spec):
    if not (shutil.which("npm") and shutil.which("node")):
        return "Node.js is not on the PATH."
    prefix.mkdir(parents=True, exist_ok=True)
    marker = prefix / "installed"
    with FileLock(f"{prefix}.lock"):
        if not marker.exists():
            command = [
                "npm",
                "install",
                "--prefix",
                prefix,
                "--ignore-scripts",
                "--no-audit",
                "--no-fund",
                spec,
            ]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                return done.stderr[-1000:] or f"exit status {done.returncode}"
            marker.touch()
    return None
