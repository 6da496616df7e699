"""Programs from conda-forge, installed into a cache folder on first use."""

import os
import sys
from pathlib import Path

from tests.support.installing import install_once

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perdure-tests"
_INSTALL = """
import asyncio, os, sys, rattler

async def install(prefix, *specs):
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash an interpreter that shuts down under them
"""


class InstallError(Exception):
    pass


def programs(prefix, *specs):
    """The `bin` folder of a prefix that holds these packages."""
    # In a process of its own, because the caller's event loop may be running.
    if error := install_once(prefix, sys.executable, "-Pc", _INSTALL, prefix, *specs):
        raise InstallError(f"Could not install {', '.join(specs)} from conda-forge:\n{error}")
    return prefix / "bin"
