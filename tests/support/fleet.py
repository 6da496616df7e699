"""Real worker processes, running the agents of `bank`."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


class Fleet:
    def __init__(self, folder, database):
        self.folder, self.database, self.workers = folder, database, {}
        (folder / "notes").touch()

    async def add(self, count=1, **options):
        command = [sys.executable, "-m", "tests.support.bank", json.dumps({**self.database, **options})]
        env = {**os.environ, "BANK": str(self.folder)}
        added = [subprocess.Popen(command, cwd=ROOT, env=env) for _ in range(count)]
        self.workers.update((worker.pid, worker) for worker in added)
        await eventually(lambda: all(each.pid in self.passed("ready", "") or each.poll() for each in added))
        return added[0]

    def notes(self):
        text = (self.folder / "notes").read_text()
        return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]

    def passed(self, point, run):
        """The process ids, one for each time that the run passed that point."""
        return [pid for name, of, pid in self.notes() if (name, of) == (point, run)]

    def trap(self, point, run):
        (self.folder / f"trap-{point}-{run}").touch()

    async def sprung(self, run):
        """The worker that has stopped at the run's trap."""
        return self.workers[(await eventually(lambda: self.passed("stopped", run)))[-1]]

    def release(self):
        (self.folder / "release").touch()

    async def kill(self, worker, with_signal=signal.SIGKILL):
        worker.send_signal(with_signal)
        await eventually(lambda: worker.poll() is not None)

    async def stop(self, worker):
        """SIGSTOP, but not inside a SQLite write: that would hold every process up, as the docs say."""
        url = self.database["url"]
        if not url.startswith("sqlite"):
            worker.send_signal(signal.SIGSTOP)
            return
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            worker.send_signal(signal.SIGSTOP)
            os.waitpid(worker.pid, os.WUNTRACED)

    def close(self):
        for worker in self.workers.values():
            worker.kill()
            worker.wait()
