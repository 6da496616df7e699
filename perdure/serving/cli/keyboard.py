"""Reading a line from the terminal, with prompt_toolkit, while the event loop goes on.

prompt_toolkit is imported only when a question is asked, as it would slow the start of every command.
"""

import asyncio
import signal
import sys
from functools import cached_property
from typing import TYPE_CHECKING

from perdure.serving.cli.terminal import err

if TYPE_CHECKING:
    from prompt_toolkit.history import History
    from prompt_toolkit.input import Input
    from prompt_toolkit.output import Output


def present() -> bool:
    """Whether a person can both see a question and answer it."""
    return sys.stdin is not None and sys.stdin.isatty() and err.is_terminal


class _CtrlC(Exception):
    """Raised in place of `KeyboardInterrupt`, which would stop the event loop."""


class Keyboard:
    """Asks on stderr, and reads stdin. Use it in work that a `SignalReceiver` can interrupt."""

    async def ask(self, question: str, history: "History | None" = None) -> str:
        """Give what is typed or pasted up to Enter. Raises `EOFError` at Ctrl-D.

        The arrow keys recall the lines of `history`, to which this one is added.
        """
        from prompt_toolkit import PromptSession
        from prompt_toolkit.application import create_app_session

        with create_app_session(self._input, self._output), self._input.raw_mode():
            self._discard_typed_ahead()
            session = PromptSession[str](
                [("bold", f"{question} ")], history=history, enable_suspend=True, interrupt_exception=_CtrlC
            )
            try:
                # Signals are the receiver's, and errors in the loop's other tasks are not the prompt's.
                line = await session.prompt_async(handle_sigint=False, set_exception_handler=False)
            except _CtrlC:
                # At a prompt the terminal sends Ctrl-C as a key. It joins the other signals on the
                # receiver's queue, and whoever takes it from there cancels this wait.
                signal.raise_signal(signal.SIGINT)
                line = await asyncio.Future[str]()
        # Bytes that are not text arrive as lone surrogates, which no provider accepts.
        return line.encode(errors="surrogateescape").decode(errors="replace").strip()

    def _discard_typed_ahead(self) -> None:
        """What was typed before a call was shown must not approve it."""
        from prompt_toolkit.input.typeahead import clear_typeahead

        while self._input.read_keys():
            pass
        self._input.flush_keys()
        clear_typeahead(self._input)

    @cached_property
    def _input(self) -> "Input":
        from prompt_toolkit.input import create_input

        return create_input(sys.stdin)

    @cached_property
    def _output(self) -> "Output":
        from prompt_toolkit.output import create_output
        from prompt_toolkit.output.vt100 import Vt100_Output

        output = create_output(sys.stderr)
        if isinstance(output, Vt100_Output):
            # Only menus need the cursor's position, and a terminal that does not report it delays each Enter.
            output.enable_cpr = False
        return output
