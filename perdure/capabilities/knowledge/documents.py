"""Markdown, text, HTML and PDF, each read as lines that know their place."""

import codecs
import io
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html.parser import HTMLParser

from perdure.capabilities.decoding import encoding_of, seems_misread
from perdure.capabilities.front_matter import front_matter
from perdure.capabilities.reading import Unreadable, decoded

# With no handler, Python prints pypdf's complaints bare, and they name no file.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    number: int
    """Its line in the file or, with `unit` "page", its page."""
    level: int = 0
    """From 1 to 6 for a heading."""
    unit: str = "line"


def plain(data: bytes) -> Iterator[Line]:
    return (Line(text, number) for number, text in enumerate(decoded(data).split("\n"), 1))


def markdown(data: bytes) -> Iterator[Line]:
    text = decoded(data)
    lines = front_matter(text)[1].split("\n")
    first = text.count("\n") - len(lines) + 2
    fence, underline = "", False
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=True), first):
        if underline:
            underline = False
        elif fence:
            fence = "" if line.strip().startswith(fence) and not line.strip().strip(fence[0]) else fence
            yield Line(line, number)
        elif opening := re.match(r"\s*(`{3,}(?=[^`]*$)|~{3,})", line[:200]):
            fence = opening[1]
            yield Line(line, number)
        elif heading := re.match(r" {0,3}(#{1,6})\s(.*)", line):
            title = heading[2].strip()
            yield Line(
                title.rstrip("#") if title.rstrip("#").endswith(" ") else title, number, len(heading[1])
            )
        elif underline := bool(line[:1].isalnum() and re.fullmatch(r"===+|---+", following.rstrip())):
            yield Line(line, number, 1 if following[0] == "=" else 2)
        else:
            yield Line(line, number)


_UNSEEN = {"script", "style", "template", "svg"}
_BLOCK = re.compile(
    r"h[1-6r]|p|br|div|li|[oud]l|d[dt]|tr|table|caption|pre|blockquote|section|article|aside|header|footer"
    r"|nav|main|body|title|fig\w+|details|summary|form|option|address"
)


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._parts: list[str] = []
        self._number = self._level = 0
        self._unseen = ""
        self._verbatim = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._unseen:
            return
        if tag in _UNSEEN:
            self._unseen = tag
        elif tag in ("td", "th") and self._number:
            self._parts.append(" | ")
        elif tag == "img" or (tag == "br" and self._level):
            self.handle_data(f" {dict(attrs).get('alt') or ''} ")
        elif _BLOCK.fullmatch(tag):
            self.end_line()
            self._verbatim |= tag == "pre"
            self._level = int(tag[1]) if tag[1:].isdigit() else 0

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            self._unseen = "" if tag == self._unseen else self._unseen
        elif _BLOCK.fullmatch(tag):
            self.end_line()
            self._verbatim &= tag != "pre"
            self._level = 0

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        for number, part in enumerate(data.split("\n"), self.getpos()[0]):
            if number > self.getpos()[0]:
                self._parts.append(" ")
                if self._verbatim:
                    self.end_line()
            self._number = self._number or (number if part.strip() else 0)
            self._parts.append(part)

    def end_line(self) -> None:
        if self._number:
            text = "".join(self._parts)
            self.lines.append(
                Line(text if self._verbatim else " ".join(text.split()), self._number, self._level)
            )
        self._parts, self._number = [], 0


def html(data: bytes) -> Iterator[Line]:
    page = _Page()
    page.feed(decoded(_as_declared(data)))
    page.close()
    page.end_line()
    return iter(page.lines)


def _as_declared(data: bytes) -> bytes:
    """Editors save a page anew and leave its `charset`, so that counts only where the bytes do not tell."""
    declared = re.search(rb"""charset=["']?([\w-]+)""", data[:2048], re.IGNORECASE)
    if not declared or encoding_of(data) != "cp1252":
        return data
    try:
        name = codecs.lookup(declared[1].decode()).name
        return (
            data if name.startswith(("utf", "ascii")) or name == "iso8859-1" else data.decode(name).encode()
        )
    except (LookupError, UnicodeError):
        return data


_LIGATURES = str.maketrans({"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"})


def pdf(data: bytes) -> Iterator[Line]:
    try:
        import pypdf
    except ImportError:
        raise Unreadable("is a PDF (install Perdure with its [pdf] extra to read it)") from None
    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise Unreadable("needs a password") from None
    if not any(page.strip() for page in pages):
        raise Unreadable("has no text (a scan needs OCR first)")
    for number, page in enumerate(pages, 1):
        for text in (
            page.translate(_LIGATURES).replace("\0", "").encode(errors="replace").decode().splitlines()
        ):
            yield Line(text, number, unit="page")


READERS: dict[str, Callable[[bytes], Iterator[Line]]] = {
    **dict.fromkeys([".md", ".markdown", ".mdx"], markdown),
    **dict.fromkeys([".txt", ".text", ".rst"], plain),
    **dict.fromkeys([".html", ".htm", ".xhtml"], html),
    ".pdf": pdf,
}


def keywords(suffix: str, data: bytes) -> str:
    """The values in a document's front matter, on one line."""
    return " ".join(front_matter(decoded(data))[0].values()) if READERS[suffix] is markdown else ""


def misread(suffix: str, data: bytes) -> bool:
    reader = READERS[suffix]
    return reader is not pdf and seems_misread(_as_declared(data) if reader is html else data)
