"""Commands as forks of a process that has done the imports, which are most of what a short command costs.

Each is still a process of its own, with its own session, streams, signals and exit code.
"""

import atexit
import fcntl
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
from contextlib import suppress

# The command line's own modules are left out, as they look at the streams when they are imported.
IMPORTED = [
    *("typer", "rich.console", "rich.table", "rich.markdown", "openai", "openai.resources.chat", "uvicorn"),
    "prompt_toolkit",
    *("perdure.capabilities", "perdure.testing", "perdure.infrastructure.sqlite.backend"),
    *("perdure.serving.app", "perdure.serving.declared.team"),
]


@functools.cache
def _parent(python_variables):
    ours, theirs = socket.socketpair()
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=theirs, cwd="/", env=env | dict(python_variables)
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


class Fork:
    """As much of `Popen` as the tests use. If stdin is a terminal, it becomes the controlling one."""

    def __init__(self, arguments, folder, env, streams):
        parent = _parent(frozenset(each for each in env.items() if each[0].startswith("PYTHON")))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(parent, [b"."], [theirs.fileno(), *streams])
            ours.sendall(json.dumps([[*map(os.fsdecode, arguments)], str(folder), env]).encode() + b"\n")
            self._news = ours.makefile("rb", buffering=0)
        self.pid, self.returncode = int(self._news.readline()), None

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._news], [], [], seconds)[0]:
            self.returncode = int(self._news.readline())
            self._news.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def close(self):
        self.kill()
        self.poll(None)


def _kill_when_abandoned(line, pid):
    """The line closes when pytest dies, however it dies."""
    with suppress(ConnectionError):
        os.read(line, 1)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _await_order():
    """It returns only in a command's process. Another stands between, to report the exit code."""
    control = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if not os.fork():
            control.close()
            line, *streams = descriptors
            with open(line, "rb", closefd=False) as file:
                order = json.loads(file.readline())
            if not (pid := os.fork()):
                os.close(line)
                return streams, *order
            for each in streams:
                os.close(each)
            threading.Thread(target=_kill_when_abandoned, args=(line, pid)).start()
            with suppress(ConnectionError):
                os.write(line, b"%d\n" % pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with suppress(ConnectionError):
                os.write(line, b"%d\n" % code)
            os._exit(0)
        for each in descriptors:
            os.close(each)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _become(streams, arguments, folder, env):
    os.setsid()
    for number, each in enumerate(streams):
        os.dup2(each, number)
        os.close(each)
    if os.isatty(0):  # keys such as Ctrl-C reach only a session whose controlling terminal it is
        fcntl.ioctl(0, termios.TIOCSCTTY)
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        mode, old = "w" if number else "r", getattr(sys, name)
        stream = open(number, mode, 1 if number == 2 else -1, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["perdure", *arguments]


if __name__ == "__main__":
    for module in IMPORTED:
        importlib.import_module(module)
    gc.freeze()
    _become(*_await_order())
    importlib.import_module("perdure.serving.cli").main()
