"""One of the demo's workers, as the demo sees it."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from perdure.kernel.core.errors import ConfigError, PerdureError
from perdure.serving.cli.demo import worker
from perdure.serving.cli.demo.worker import READY, WorkerConfig


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process = process
        self._stdin = process.stdin
        self._stdout = process.stdout
        self.pid = process.pid

    async def start(self, config: WorkerConfig) -> None:
        # Not as arguments, which every user of the machine can read: the URL may hold a password.
        self._stdin.write(json.dumps(config).encode() + b"\n")
        if not (line := await self._stdout.readline()):
            raise PerdureError(f"The worker with pid {self.pid} ended before it was ready.")
        if (answer := json.loads(line)) != READY:
            raise ConfigError(answer)

    def check_alive(self) -> None:
        if (code := self._process.returncode) is not None:
            raise PerdureError(f"The worker with pid {self.pid} ended by itself, with status {code}.")

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    async def stop(self) -> None:
        self._stdin.close()
        await self._process.wait()


@asynccontextmanager
async def worker_process() -> AsyncIterator[WorkerProcess]:
    """Spawn a worker. Python loads at once, to save time, but nothing is touched until `start`."""
    process = WorkerProcess(
        await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"import {worker.__name__} as worker; worker.main()"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the demo, which then clears up
        )
    )
    try:
        yield process
    except BaseException:
        await process.kill()
        raise
    await process.stop()
