"""The source of the first release, from this repository's history, and processes that run it."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.release.upgrade import app
from tests.support.conda import CACHE
from tests.support.fleet import ROOT
from tests.support.installing import install_once

COMMIT = "ed2bc96"
_UNPACK = (
    'mkdir -p "$3" && git -C "$1" archive -o "$3/source.tar" "$2" perdure && tar -xf "$3/source.tar" -C "$3"'
)


def source():
    """The folder that holds its package."""
    has_commit = ["git", "-C", ROOT, "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    try:
        subprocess.run(has_commit, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        # Not `missing`: a shallow clone or a source archive is a sound checkout, also for the full tests.
        pytest.skip(f"This checkout lacks commit {COMMIT}, the release to upgrade from.")
    folder = CACHE / f"release-{COMMIT}"
    if error := install_once(folder, "sh", "-c", _UNPACK, "sh", ROOT, COMMIT, folder):
        pytest.fail(f"Could not unpack {COMMIT}: {error}")
    return folder


class OldProcess:
    def __init__(self, process, log):
        self._process, self._log = process, log
        self.pid = process.pid

    def log(self):
        return self._log.read_text()

    async def line(self):
        line = await asyncio.wait_for(self._process.stdout.readline(), 60)
        assert line, self.log()
        return line.decode().strip()

    async def tries(self, command):
        """Gives "done", or the error."""
        self._process.stdin.write(f"{command}\n".encode())
        return await self.line()

    async def stop(self):
        """Let it leave in good order, and give its exit code."""
        self._process.stdin.close()
        return await asyncio.wait_for(self._process.wait(), 60)

    async def kill(self):
        if self._process.returncode is None:
            self._process.kill()
        await self._process.wait()


@asynccontextmanager
async def old_process(url, *runs):
    """A worker of the first release, once it has these runs of `app` in flight."""
    folder, log = source(), app.bank() / "old.log"
    with log.open("w") as errors:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, app.__file__, url, *runs),
            cwd=app.bank(),
            env={**os.environ, "PYTHONPATH": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
    old = OldProcess(process, log)
    try:
        package = Path((await old.line()).removeprefix("ready "))
        assert package.is_relative_to(folder)
        yield old
    finally:
        await old.kill()
