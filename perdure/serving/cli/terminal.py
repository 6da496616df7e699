"""All output goes through here, so that what users and models wrote stays text."""

import io
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from perdure.infrastructure.serving_factory import plain

Part = str | Text
"""A string is escaped when it is printed. A `Text` was escaped when `styled` or `joined` made it."""

MIN_WRAP_WIDTH = 30
"""With fewer columns than this, a few words to a line would be unreadable, so the terminal wraps the row."""

# Control characters, lone surrogates, and the marks that reorder a line, which could disguise a call.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_RETURN_AT_END = re.compile(r"\r$", re.MULTILINE)


def escaped(text: str) -> str:
    """The text with every character that could steer a terminal written as an escape."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _RETURN_AT_END.sub("", text))


def styled(text: str, style: str = "") -> Text:
    return Text.assemble((escaped(text), style))


def joined(*parts: Part) -> Text:
    return Text.assemble(*(escaped(part) if isinstance(part, str) else part for part in parts))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Output:
    """stdout or stderr. Every method escapes what it prints."""

    def __init__(self, file: TextIO) -> None:
        self._console = _Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._file = file
        self._held: list[Any] | None = None

    @property
    def is_terminal(self) -> bool:
        return self._file.isatty()

    def say(self, *parts: Part, end: str = "\n") -> None:
        self._console.print(joined(*parts), end=end)

    def write(self, text: str) -> None:
        """Text with no styles, its tabs kept, and no line ending added."""
        self._file.write(escaped(text))
        self._file.flush()

    def json(self, value: Any) -> None:
        if self._held is not None:
            self._held.append(plain(value))
            return
        # As ASCII it needs no escaping of ours, so a program reads back exactly what was stored.
        self._file.write(json.dumps(plain(value), indent=2) + "\n")
        self._file.flush()

    @contextmanager
    def holding_json(self) -> Iterator[list[Any]]:
        """Collect the JSON documents in place of printing them, so that several can be printed as one."""
        self._held = []
        try:
            yield self._held
        finally:
            self._held = None

    @contextmanager
    def progress_bar(self, label: str) -> Iterator[Callable[[int, int], None]]:
        """Gives a function to call with the work done and the total. Only a terminal is shown the bar."""
        from rich import progress  # here, as few commands need it

        columns = label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=self._console, disable=not self.is_terminal) as bar:
            task = bar.add_task(label, total=None, visible=False)
            yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)

    def columns(self, rows: Sequence[Sequence[Part]], header: Sequence[str] = (), indent: int = 0) -> None:
        """Aligned rows. Only the last column wraps, so an id is never cut, and in a pipe a row is a line."""
        table = [[joined(cell) for cell in row] for row in rows]
        if header:
            table.insert(0, [styled(name, "bold") for name in header])
        widths = [max(cell.cell_len for cell in column) + 2 for column in zip(*table, strict=True)][:-1]
        margin = indent + sum(widths)
        for *cells, last in table:
            padded = [cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=True)]
            lead = joined(" " * indent, *padded)
            for piece in self._wrapped(last, self._console.width - margin):
                line = lead + piece
                line.rstrip()
                self.say(line)
                lead = joined(" " * margin)

    def _wrapped(self, text: Text, room: int) -> list[Text]:
        if self.is_terminal and room >= MIN_WRAP_WIDTH:
            return list(text.wrap(self._console, room))
        return list(text.split(allow_blank=True))


out = Output(sys.stdout)
err = Output(sys.stderr)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            err.say(self.format(record))
        except OSError:  # a worker must outlive whoever was reading its log
            self.handleError(record)


_log = _LogHandler()
"""Where the engine's log goes."""


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("perdure")
    logger.addHandler(_log)
    logger.propagate = False


def stamp_log() -> None:
    """For a command that runs unattended, whose log is read later."""
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    _log.setFormatter(formatter)


def hide_logged_requests() -> None:
    """For a command that shows requests itself, as the worker logs each one too."""
    _log.addFilter(lambda record: "needs a person" not in str(record.msg))
