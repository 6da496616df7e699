"""Reading a line from the terminal while the event loop goes on."""

import asyncio
import os
import sys
import threading
from concurrent.futures import Future

from perdure.serving.cli.terminal import err, styled

LONGEST_LINE = 65_536


def present() -> bool:
    """Whether a person can both see a question and answer it."""
    return sys.stdin is not None and sys.stdin.isatty() and err.is_terminal


class Keyboard:
    def __init__(self) -> None:
        self._line: Future[bytes] | None = None

    async def ask(self, question: str) -> str:
        """Raises `EOFError` at Ctrl-D."""
        _discard_typed_ahead()
        # A read cannot be cancelled, so that of an abandoned question serves the next one.
        if self._line is None or self._line.done():
            self._line = Future()
            self._line.set_running_or_notify_cancel()
            threading.Thread(target=_read, args=[self._line], daemon=True).start()
        err.say(styled(question, "bold"), end=" ")
        line = b""
        try:
            line = await asyncio.wrap_future(self._line)
        finally:
            if not line.endswith(b"\n"):
                err.say()
        if not line:
            raise EOFError
        return line.decode(sys.stdin.encoding, "replace").strip()


def _read(line: Future[bytes]) -> None:
    # Not through `sys.stdin`: a thread that holds its lock aborts the interpreter at exit.
    try:
        line.set_result(os.read(sys.stdin.fileno(), LONGEST_LINE))
    except OSError:
        line.set_result(b"")


def _discard_typed_ahead() -> None:
    """What was typed before a call was shown must not approve it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
