"""Three worker processes, of the old build at first."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.soak.shop import LEASE

ROOT = Path(__file__).parents[2]
PLACES = range(3)


class Workers:
    """`arguments` are those of `shop.work`, without the build."""

    def __init__(self, arguments: list[str], log: Path) -> None:
        self._arguments, self._log = arguments, log
        self._processes: list[subprocess.Popen[bytes]] = []
        self._builds = ["old" for _ in PLACES]

    def __enter__(self) -> "Workers":
        self._log.write_text("")
        try:
            for place in PLACES:
                self._processes.append(self._start(place))
            self.await_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, place: int) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "benchmarks.soak.shop", *self._arguments, self._builds[place]]
        env = os.environ | {"no_proxy": "127.0.0.1"}
        with self._log.open("ab") as log:
            return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=log)

    def await_ready(self) -> None:
        for process in self._processes:
            if process.stdout and not process.stdout.closed:
                with process.stdout:
                    process.stdout.readline()

    def check_alive(self) -> None:
        for process in self._processes:
            if process.poll() is not None:
                raise RuntimeError(f"A worker ended by itself:\n{self._log.read_text()[-2000:]}")

    def megabytes(self) -> float:
        """The resident memory of the first."""
        self.check_alive()
        return int(self._status(0, "VmRSS")) * 1024 / 1e6

    def _status(self, place: int, field: str) -> str:
        status = Path(f"/proc/{self._processes[place].pid}/status").read_text()
        return status.partition(f"{field}:")[2].split()[0]

    def diverged(self) -> set[str]:
        """The runs that have diverged on a worker."""
        return set(re.findall(r"Run (\S+) has diverged", self._log.read_text()))

    # Each of these returns whether it had its effect.

    async def replace(self, place: int, how: signal.Signals) -> bool:
        await asyncio.to_thread(self.await_ready)
        old, self._processes[place] = self._processes[place], self._start(place)
        return await _end(old, how)

    async def deploy(self, place: int) -> bool:
        """As the docs say: start the new worker, then stop the old one."""
        await asyncio.to_thread(self.await_ready)
        self._builds[place] = "new"
        old, self._processes[place] = self._processes[place], self._start(place)
        try:
            await asyncio.to_thread(self.await_ready)
        finally:
            has_ended = await _end(old, signal.SIGTERM)
        return has_ended

    async def pause(self, place: int) -> bool:
        self._processes[place].send_signal(signal.SIGSTOP)
        await asyncio.sleep(2 * LEASE)
        was_stopped = self._status(place, "State") == "T"
        self._processes[place].send_signal(signal.SIGCONT)
        return was_stopped


async def _end(process: subprocess.Popen[bytes], how: signal.Signals) -> bool:
    was_alive = process.poll() is None
    try:
        process.send_signal(how)
        return await asyncio.to_thread(process.wait, 60) in (0, -how) and was_alive
    finally:
        process.kill()
