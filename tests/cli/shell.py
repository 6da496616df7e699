"""The real command in a process of its own, on pipes or on a terminal."""

import asyncio
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import termios
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import perdure
from tests.cli.forks import Fork
from tests.support.waiting import eventually

COMMAND = Path(sys.executable).with_name("perdure")
TIED = [path, "--pdeathsig", "KILL"] if (path := shutil.which("setpriv")) else []
"""What follows it dies with pytest, even if that is killed."""
EDITOR = re.compile(r"(?:\x1b\[\?12l\x1b\[\?25h)?\x1b\[\?2004h(.*?)(\x1b\[\?2004l|\Z)", re.DOTALL)
"""What the line editor draws, between turning bracketed paste on and off."""
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\r\x08]")
STYLE = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def suggested(self, command):
        """The arguments of the first such command that was printed to be pasted."""
        return shlex.split(re.search(rf"^  perdure ({command} .*)$", self.out + self.err, re.MULTILINE)[1])


class Process:
    def __init__(self, popen, out, err):
        self.popen, self._files = popen, (out, err)

    def read(self):
        return [os.pread(file.fileno(), 2**24, 0).decode() for file in self._files]

    async def says(self, text):
        await eventually(lambda: self.popen.poll() is not None or text in "".join(self.read()))
        assert text in "".join(self.read())

    async def done(self):
        await eventually(lambda: self.popen.poll() is not None)
        done = Done(self.popen.returncode, *self.read())
        assert "Traceback" not in done.err, done.err
        return done


class Terminal:
    def __init__(self, popen, master):
        self.popen, self._master, self._bytes, self._seen = popen, master, b"", 0
        os.set_blocking(master, False)

    @property
    def drawn(self):
        with suppress(OSError):
            while chunk := os.read(self._master, 65536):
                self._bytes += chunk
        return self._bytes.decode(errors="replace").replace("\r\n", "\n")

    @property
    def raw(self):
        """Of each prompt only the question is kept, as the editor redraws it at every key."""

        def question(editor):
            first, shown, _ = editor[1].partition("\x1b[?25h")
            return (ESCAPE.sub("", first).strip() + " " if shown else "") + ("\n" if editor[2] else "")

        return EDITOR.sub(question, self.drawn)

    @property
    def screen(self):
        return STYLE.sub("", self.raw)

    def type(self, keys):
        os.write(self._master, keys.encode(errors="surrogateescape"))

    async def paste(self, text):
        """As a terminal does, and no faster than the command reads."""
        left = f"\x1b[200~{text}\x1b[201~".encode()

        def written():
            nonlocal left
            with suppress(BlockingIOError):
                left = left[os.write(self._master, left) :]
            return not left

        await eventually(written)

    @property
    def is_restored(self):
        """Whether the terminal echoes, edits lines and sends signals, as a shell would find it."""
        modes = termios.ECHO | termios.ICANON | termios.ISIG
        return termios.tcgetattr(self._master)[3] & modes == modes

    async def says(self, text):
        """Wait for text that comes after what was last waited for."""
        await eventually(lambda: self.popen.poll() is not None or text in self.screen[self._seen :])
        assert text in self.screen[self._seen :], self.screen
        self._seen = self.screen.index(text, self._seen) + len(text)

    async def answer(self, question, line):
        await self.says(question)
        self.type(line + "\n")

    async def code(self):
        await eventually(lambda: self.drawn is not None and self.popen.poll() is not None)
        assert "Traceback" not in self.screen, self.screen
        return self.popen.returncode


class Shell:
    """Commands run in `folder`, so by default they share the database under it."""

    def __init__(self, folder: Path, stack: ExitStack):
        self.folder, self._stack = folder, stack
        ambient = ("ANTHROPIC_", "OPENAI_", "OLLAMA_", "FORCE_COLOR", "NO_COLOR", "TTY_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ambient)}
        self.env |= {"PERDURE_POLL": "0.02", "TERM": "xterm", "COLUMNS": "100", "no_proxy": "127.0.0.1"}

    def popen(self, command, **options):
        popen = subprocess.Popen(
            [*TIED, *command], cwd=self.folder, env=self.env, start_new_session=True, **options
        )
        self._stack.enter_context(popen)
        self._stack.callback(popen.kill)
        return popen

    def _fork(self, arguments, streams):
        return self._stack.enter_context(closing(Fork(arguments, self.folder, self.env, streams)))

    def start(self, *arguments, stdin=b"", command=None):
        source, out, err = (self._stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))  # noqa: SIM115
        os.pwrite(source.fileno(), stdin, 0)
        if command is None:
            return Process(self._fork(arguments, [each.fileno() for each in (source, out, err)]), out, err)
        return Process(self.popen([*command, *arguments], stdin=source, stdout=out, stderr=err), out, err)

    async def __call__(self, *arguments, code=0, **options):
        done = await self.start(*arguments, **options).done()
        assert done.code == code, done
        return done

    def terminal(self, *arguments):
        master, slave = pty.openpty()
        self._stack.callback(os.close, master)
        popen = self._fork(arguments, [slave] * 3)
        os.close(slave)
        return Terminal(popen, master)

    async def refused(self, code, mistakes):
        """Each command line ends with this code, and with one line that has these words."""

        async def check(line, words):
            done = await self(*shlex.split(line), code=code)
            assert done.out == "" and done.err.count("\n") == 1 and words in done.err, (line, done)

        await asyncio.gather(*(check(line, words) for line, words in mistakes.items()))

    def connect(self, *agents):
        """The commands' database, from this process."""
        url = f"sqlite:///{self.folder}/.perdure/perdure.db"
        return perdure.connect(url, agents=agents, worker=bool(agents), settings={"poll": 0.02})

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    def go(self):
        """Let whatever is held up or broken in shop.py go on."""
        (self.folder / "go").touch()
