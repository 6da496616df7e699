"""A process that owns a temporary folder and the program running in it, and removes both when we are gone.

It takes orders on its standard input, which ends however we die, SIGKILL included.
"""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# PostgreSQL and PgBouncer refuse to run as root.
NOBODY = pwd.getpwnam("nobody") if os.geteuid() == 0 else None


class Keeper:
    """Runs one program at a time in `folder`, as nobody if we are root."""

    def __init__(self):
        # In its own session, so that a signal to our whole process group leaves it to clean up.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.folder = Path(self._answer())

    def write(self, name, text):
        """Make a file that the program can read."""
        path = self.folder / name
        path.write_text(text, encoding="utf-8")
        _hand_over(path)
        return path

    def start(self, command, fatal=signal.SIGKILL):
        """`fatal` is the signal that ends the program and its children at once."""
        self._ask("start", [str(word) for word in command], fatal)

    def output(self):
        """What the latest program has printed."""
        return (self.folder / "output").read_text(errors="replace")

    def running(self):
        return self._ask("running")

    def wait(self, send=None):
        """The program's exit status, after sending it a signal if one is given."""
        return self._ask("wait", send)

    def close(self):
        # Said aloud, because a forked child of ours may be holding the pipe open.
        self._process.communicate("null\n")

    def _ask(self, *order):
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError("The keeper has died; see its standard error.")


class _Program:
    def __init__(self, folder):
        self.folder = folder
        self.process = self.fatal = None

    def start(self, command, fatal):
        self.end()
        user = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []} if NOBODY else {}
        self.fatal = fatal
        with open(self.folder / "output", "wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={"LC_ALL": "C", "PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **user,
            )

    def running(self):
        return self.process is not None and self.process.poll() is None

    def wait(self, send):
        if send:
            self.process.send_signal(send)
        # Not for ever: a smart shutdown waits for its clients, and meanwhile our owner could die unseen.
        return self.process.wait(60)

    def end(self):
        if self.running():
            try:
                self.wait(self.fatal)
            except subprocess.TimeoutExpired:
                self.wait(signal.SIGKILL)


def _hand_over(path):
    if NOBODY:
        os.chown(path, NOBODY.pw_uid, NOBODY.pw_gid)


def _temporary_root():
    """TMPDIR, unless it is closed to nobody or too long for the path of a socket."""
    root = Path(tempfile.gettempdir()).resolve()
    closed = NOBODY and not all(folder.stat().st_mode & 0o001 for folder in (root, *root.parents))
    return "/tmp" if closed or len(bytes(root)) > 60 else root


def _keep():
    def answer(value):
        os.write(1, f"{json.dumps(value)}\n".encode())

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    program = _Program(Path(tempfile.mkdtemp(prefix="perdure-", dir=_temporary_root())))
    try:
        _hand_over(program.folder)
        answer(str(program.folder))
        while order := json.loads(sys.stdin.readline() or "null"):
            answer(getattr(program, order[0])(*order[1:]))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        program.end()
        shutil.rmtree(program.folder)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):
        _keep()
