"""Reads each kind of document as lines that know their place.

Libraries turn HTML, Office files and CSV into Markdown, so that headings and tables have one form, and
markdown-it says where those are. Plain text and PDF have neither. Each library is imported on first use.
"""

import io
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from perdure.capabilities.front_matter import front_matter
from perdure.capabilities.knowledge import office, tables, workbooks
from perdure.capabilities.knowledge.converting import MAX_CHARACTERS, check_size, library
from perdure.capabilities.reading import Unreadable, decoded

MAX_HTML_DEPTH = 1024
"""The deepest that the converter goes. Pages that leave tags open nest far deeper than they look."""

# With no handler, Python prints pypdf's complaints bare, and they name no file.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


@dataclass(frozen=True, slots=True)
class Line:
    text: str
    number: int
    """The line in the file, or the page of a PDF."""
    level: int = 0
    """From 1 to 6 for a heading."""
    table: int = 0
    """For a row of a table, the number of the table's first line."""


@dataclass(frozen=True, slots=True)
class Document:
    lines: list[Line]
    unit: str
    """What a citation counts: "line", "page", or "part" for a converted file, whose lines nobody sees."""
    keywords: str = ""
    """Words that describe the document and are not in its text, such as a title or tags."""
    hidden: Sequence[str] = ()
    """The parts that its author has hidden, which are left out."""


def plain(data: bytes) -> Document:
    texts = decoded(data).split("\n")
    return Document([Line(text, number) for number, text in enumerate(texts, 1)], "line")


def markdown(data: bytes) -> Document:
    text = decoded(data)
    fields, body = front_matter(text)
    first = text.count("\n") - body.count("\n") + 1
    return Document(_markdown_lines(body, first), "line", " ".join(fields.values()))


def html(data: bytes) -> Document:
    return _from_html(decoded(data))


def _from_html(source: str) -> Document:
    import html_to_markdown

    options = html_to_markdown.ConversionOptions(
        # Unmarked, ten to the sixth would read as 106.
        sup_symbol="<sup>",
        sub_symbol="<sub>",
        # Marks of emphasis inside a word would keep it from being found.
        strip_tags=["b", "strong", "i", "em"],
        exclude_selectors=["svg", "title"],
        inline_data_media="alt_text_only",
        hidden_content="reachable",  # closed tabs and folded answers
        # The cleaning drops forms, and some sites put the whole page in one.
        preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
        extract_metadata=True,
        wrap=True,  # joins the lines of a paragraph, and this width breaks none again
        wrap_width=MAX_CHARACTERS,
        br_in_tables=True,  # or the lines of one cell would run together
        compact_tables=True,
        max_depth=MAX_HTML_DEPTH,
    )
    result = html_to_markdown.convert(source, options)
    if any(each.kind == html_to_markdown.WarningKind.DEPTH_LIMIT_EXCEEDED for each in result.warnings):
        raise Unreadable(f"has elements nested over {MAX_HTML_DEPTH:,} deep (close its tags)")
    text = result.content or ""
    # The title comes as front matter. A rule with an empty line after it is the page's own.
    fields, body = ({}, text) if text.startswith("---\n\n") else front_matter(text)
    return Document(_markdown_lines(body), "part", fields.get("title", ""))


def word_or_slides(format: str, data: bytes) -> Document:
    source, hidden = office.as_html(data, format)
    return _with_text(replace(_from_html(source), hidden=hidden))


def excel(data: bytes) -> Document:
    text, hidden = workbooks.as_markdown(data)
    return _with_text(Document(_markdown_lines(text), "part", hidden=hidden))


def _with_text(document: Document) -> Document:
    if not any(line.text.strip() for line in document.lines):
        raise Unreadable("has no text that is not hidden" if document.hidden else "has no text")
    return document


def csv(data: bytes, separator: str | None = None) -> Document:
    rows = tables.csv_rows(decoded(data), separator)
    return Document(_markdown_lines(tables.markdown(rows)), "part")


_LIGATURES = str.maketrans({"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"})


def pdf(data: bytes) -> Document:
    pypdf = library("pypdf", "a PDF", "pdf")
    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise Unreadable("needs a password") from None
    if not any(page.strip() for page in pages):
        raise Unreadable("has no text (a scan needs OCR first)")
    lines: list[Line] = []
    for number, page in enumerate(pages, 1):
        text = page.translate(_LIGATURES).replace("\0", "").encode(errors="replace").decode()
        lines += [Line(each, number) for each in text.splitlines()]
    return Document(lines, "page")


class _BlockTokens(list[Any]):
    """markdown-it's tokens without those of table cells, which would take gigabytes for a large sheet."""

    def append(self, token: Any) -> None:
        if token.level == 0 or (self and self[-1].type == "heading_open"):
            super().append(token)


def _markdown_lines(text: str, first: int = 1) -> list[Line]:
    """The lines of some Markdown, numbered from `first`, with headings and rows of tables marked."""
    from markdown_it import MarkdownIt

    check_size(len(text))
    parser = MarkdownIt("commonmark").enable("table")
    tokens = _BlockTokens()
    parser.block.parse(text, parser, {}, tokens)
    lines = {index: Line(each, first + index) for index, each in enumerate(text.split("\n"))}
    for position, token in enumerate(tokens):
        if token.type == "table_open":
            start, end = token.map
            for index in range(start, end):
                lines[index] = Line(lines[index].text, first + index, table=first + start)
        elif token.type == "heading_open":
            start, end = token.map
            title = " ".join(tokens[position + 1].content.split())
            lines[start] = Line(title, first + start, level=int(token.tag[1]))
            for index in range(start + 1, end):  # such as an underline
                del lines[index]
    return list(lines.values())


TEXT_READERS: dict[str, Callable[[bytes], Document]] = {
    **dict.fromkeys([".md", ".markdown", ".mdx"], markdown),
    **dict.fromkeys([".txt", ".text", ".rst"], plain),
    **dict.fromkeys([".html", ".htm", ".xhtml"], html),
    ".csv": csv,
    ".tsv": partial(csv, separator="\t"),
}
READERS: dict[str, Callable[[bytes], Document]] = {
    **TEXT_READERS,
    ".pdf": pdf,
    ".docx": partial(word_or_slides, "docx"),
    ".xlsx": excel,
    ".pptx": partial(word_or_slides, "pptx"),
}

OTHER_DOCUMENTS = (".doc", ".xls", ".ppt", ".xlsm", ".odt", ".ods", ".odp", ".rtf")
"""People expect these to be searched, so each is named when it is skipped."""

_KEPT_TAG = re.compile(r"</?su[bp]>|<br>")


def searchable(text: str) -> str:
    """The text whose words find a passage: H<sub>2</sub>O is found as H2O, and m<sup>2</sup> as m and 2."""
    return _KEPT_TAG.sub(lambda tag: "" if "sub" in tag[0] else " ", text)
