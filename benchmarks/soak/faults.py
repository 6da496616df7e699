"""Three worker processes, and what is done to them and to their servers."""

import asyncio
import random
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.soak.ledger import Ledger
from benchmarks.soak.shop import LEASE
from tests.support.servers import Postgres, Redis

ROOT = Path(__file__).parents[2]
CALM = 2
"""The seconds between the end of one fault and the next."""


class Faults:
    """The first worker is paused like the others but never ended, so that a leak would show in it."""

    def __init__(self, postgres: Postgres, redis: Redis, ledger: Ledger, log: Path, seed: int) -> None:
        self._postgres, self._redis, self._ledger, self._log = postgres, redis, ledger, log
        self._rng = random.Random(seed)
        self._workers: list[subprocess.Popen[bytes]] = []
        self.done: Counter[str] = Counter()
        self.pausing = False
        self._turn = 1

    def __enter__(self) -> "Faults":
        try:
            for _ in range(3):
                self._workers.append(self._start())
            self._await_ready(*self._workers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.kill()
            worker.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "benchmarks.soak.shop", self._postgres.url, self._redis.url]
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [*command, self._ledger.path], cwd=ROOT, stdout=subprocess.PIPE, stderr=log
            )

    def _await_ready(self, *workers: subprocess.Popen[bytes]) -> None:
        for worker in workers:
            if worker.stdout and not worker.stdout.closed:
                with worker.stdout:
                    worker.stdout.readline()

    def _crash_postgres(self) -> None:
        self._await_ready(*self._workers)  # one that finds no database when it starts gives up
        self._postgres.restart()

    def megabytes(self) -> float:
        """The resident memory of the worker that lives throughout."""
        self._check_alive()
        status = Path(f"/proc/{self._workers[0].pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) * 1024 / 1e6

    def _check_alive(self) -> None:
        for worker in self._workers:
            if worker.poll() is not None:
                raise RuntimeError(f"A worker ended by itself:\n{self._log.read_text()[-2000:]}")

    async def inject(self, until: asyncio.Event) -> None:
        """Every kind once in each round, in a shuffled order."""
        kinds = {
            "SIGKILL": lambda: self._replace(signal.SIGKILL),
            "SIGTERM": lambda: self._replace(signal.SIGTERM),
            "SIGSTOP": self._pause,
            "PostgreSQL crashed": lambda: asyncio.to_thread(self._crash_postgres),
            "Redis flushed": lambda: asyncio.to_thread(self._redis.flush),
            "Redis stopped": self._stop_redis,
        }
        while True:
            for name in self._rng.sample(list(kinds), len(kinds)):
                await asyncio.sleep(CALM)
                self._check_alive()
                if until.is_set():
                    return
                await kinds[name]()
                self.done[name] += 1

    async def _replace(self, how: signal.Signals) -> None:
        place = self._turn = 3 - self._turn
        await asyncio.to_thread(self._await_ready, self._workers[place])
        old, self._workers[place] = self._workers[place], self._start()
        try:
            old.send_signal(how)
            await asyncio.to_thread(old.wait, 60)
        finally:
            old.kill()

    async def _pause(self) -> None:
        worker, self.pausing = self._rng.choice(self._workers), True
        worker.send_signal(signal.SIGSTOP)
        await asyncio.sleep(2 * LEASE)
        worker.send_signal(signal.SIGCONT)
        self.pausing = False

    async def _stop_redis(self) -> None:
        await asyncio.to_thread(self._redis.stop)
        await asyncio.sleep(LEASE)
        await asyncio.to_thread(self._redis.start)
