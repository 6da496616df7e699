"""Markdown that is drawn as it arrives."""

import sys
import time

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.text import Text

from perdure.serving.cli.terminal import escaped, out

REDRAW_SHARE = 0.2
"""The share of the time that redrawing may take, so that a long block does not starve the worker."""

# Tags and link definitions would be dropped from the screen, so they stay text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("reference")
_CONSOLE = Console(file=sys.stdout)


def drawn(source: str) -> list[Text]:
    """Markdown as styled lines, with no blank line at either end."""
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _PARSER.parse(escaped(source))
    lines = []
    for segments in _CONSOLE.render_lines(markdown, pad=False):
        line = Text()
        for text, style, _ in segments:
            # An entity such as `&#x202e;` has only now become a character, and an image a hidden link.
            line.append(escaped(text), style.update_link(None) if style else None)
        line.rstrip()
        lines.append(line)
    while lines and not lines[0]:
        del lines[0]
    while lines and not lines[-1]:
        del lines[-1]
    return lines


class LiveMarkdown:
    """Draws Markdown that grows at its end.

    Finished blocks are printed once. Only the last is redrawn, and only as much of it as fits the screen.
    """

    def __init__(self) -> None:
        self._source = ""
        self._begun = False
        self._stale = False
        self._due = 0.0
        self._live: Live | None = None

    def add(self, text: str) -> None:
        self._source += text
        self._stale = True
        self.redraw()

    def redraw(self) -> None:
        if self._stale and (start := time.monotonic()) >= self._due:
            self._draw()
            self._stale = False
            self._due = start + (time.monotonic() - start) / REDRAW_SHARE

    def _draw(self) -> None:
        # The parser would count a lone carriage return as a line.
        self._source = escaped(self._source)
        lines = self._source.split("\n")
        # A line that is still growing may yet turn out to belong to the block before it.
        blocks = [each.map[0] for each in _PARSER.parse("\n".join(lines[:-1])) if each.map and not each.level]
        if len(blocks) > 1:
            self._print("\n".join(lines[: blocks[-1]]))
            self._source = "\n".join(lines[blocks[-1] :])
        if self._live is None:
            self._live = Live(console=_CONSOLE, auto_refresh=False, transient=True)
            self._live.start()
        tail = self._gap() + drawn(self._source)
        self._live.update(Text("\n").join(tail[-max(_CONSOLE.height - 2, 1) :]), refresh=True)

    def _gap(self) -> list[Text]:
        """A blank line, if a block has been printed above."""
        return [Text()] if self._begun else []

    def finish(self) -> None:
        self._print(self._source)
        self._source = ""
        self._begun = False
        self._stale = False

    def _print(self, source: str) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        if source.strip():
            for line in self._gap() + drawn(source):
                out.say(line)
            self._begun = True
