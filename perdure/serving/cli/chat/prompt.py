"""Reading a message, which may have been pasted."""

import os
import select
import sys

from perdure.kernel.core.errors import InvalidInput
from perdure.serving.cli.keyboard import LONGEST_LINE, Keyboard

FULL_LINE = 4095
"""A Linux terminal drops the bytes of a line after this many."""
PASTING = 0.05
"""Text that follows a line within these seconds was pasted with it."""


async def read_message(keyboard: Keyboard) -> str:
    """Raises `EOFError` at Ctrl-D."""
    first = await keyboard.ask(">")
    rest = _pasted()
    if len(first.encode()) >= FULL_LINE:
        raise InvalidInput(
            f"The terminal cut that line at {FULL_LINE:,} bytes, so it was not sent. "
            "Break it into lines, or pipe it to `perdure run AGENT - --thread NAME`."
        )
    return f"{first}\n{rest}".strip()


def _pasted() -> str:
    if sys.platform == "win32":
        return ""
    import termios

    stdin, rest = sys.stdin.fileno(), b""
    before, now = termios.tcgetattr(stdin), termios.tcgetattr(stdin)
    # The last line of a paste has no line end, and a terminal that edits lines would keep it back.
    now[3] &= ~termios.ICANON
    termios.tcsetattr(stdin, termios.TCSANOW, now)
    try:
        while select.select([stdin], [], [], PASTING)[0] and (more := os.read(stdin, LONGEST_LINE)):
            rest += more
    finally:
        termios.tcsetattr(stdin, termios.TCSANOW, before)
    if rest and not rest.endswith(b"\n"):
        os.write(sys.stderr.fileno(), b"\n")
    return rest.decode(sys.stdin.encoding, "replace")
