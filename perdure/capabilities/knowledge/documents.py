"""Reads each kind of document as lines that know their place.

Libraries turn HTML, Office files and CSV into Markdown, so that headings and tables have one form, and
markdown-it says where those are. Plain text and PDF have neither. Each library is imported on first use.
"""

import importlib
import io
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from zipfile import BadZipFile

from perdure.capabilities.front_matter import front_matter
from perdure.capabilities.knowledge import workbooks
from perdure.capabilities.reading import Unreadable, decoded

MAX_CHARACTERS = 20_000_000
"""Of a document's Markdown: as much as the most passages of one file can hold."""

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


def plain(data: bytes) -> Document:
    texts = decoded(data).split("\n")
    return Document([Line(text, number) for number, text in enumerate(texts, 1)], "line")


def markdown(data: bytes) -> Document:
    text = decoded(data)
    fields, body = front_matter(text)
    first = text.count("\n") - body.count("\n") + 1
    return Document(_markdown_lines(body, first), "line", " ".join(fields.values()))


def html(data: bytes) -> Document:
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
    result = html_to_markdown.convert(decoded(data), options)
    if any(each.kind == html_to_markdown.WarningKind.DEPTH_LIMIT_EXCEEDED for each in result.warnings):
        raise Unreadable(f"has elements nested over {MAX_HTML_DEPTH:,} deep (close its tags)")
    text = result.content or ""
    # The title comes as front matter. A rule with an empty line after it is the page's own.
    fields, body = ({}, text) if text.startswith("---\n\n") else front_matter(text)
    return Document(_markdown_lines(body), "part", fields.get("title", ""))


# At one of its own limits the converter raises nothing, and leaves a note like these in the text.
_CUT_SHORT = re.compile(r"document truncated\\?\]|output truncated: the document")


def office(format: str, data: bytes) -> Document:
    converter = _optional("office_oxide", "an Office document", "office")
    try:
        text = converter.Document.from_bytes(data, format).to_markdown()
    except converter.OfficeOxideError as error:
        raise Unreadable(f"is damaged, locked or not a .{format} file ({str(error)[:200]})") from None
    if _CUT_SHORT.search(text):
        raise Unreadable("is too large or too deeply nested to be read whole (split it)")
    if not text.strip():
        raise Unreadable("has no text")
    return Document(_markdown_lines(text), "part")


def excel(data: bytes) -> Document:
    # Not the converter of the other Office files, which gives 9:30 as 0.3958 and 36 hours as a day in 1900.
    converter = _optional("anydoc", "an Office document", "office")
    try:
        book = workbooks.opened(data)
        text = converter.to_markdown_bytes(book.unhidden, "xlsx")
    except converter.ResourceLimitError:
        raise Unreadable("is too large to be read whole (split it)") from None
    except (BadZipFile, converter.ConvertError) as error:
        raise Unreadable(f"is damaged, locked or not a .xlsx file ({str(error)[:200]})") from None
    if any(book.notes):
        text += "\n\n## Notes\n\n" + "\n".join(f"- {each}" for each in book.notes if each)
    if not text.strip():
        raise Unreadable("has no text")
    if len(book.sheets) == 1:  # the converter names sheets only when there are several
        text = f"## {book.sheets[0]}\n\n{text}"
    return Document(_markdown_lines(text), "part")


def csv(data: bytes) -> Document:
    converter = _optional("anydoc", "a CSV file", "office")
    text = converter.to_markdown_bytes(decoded(data).encode(), "csv")
    return Document(_markdown_lines(text), "part")


_LIGATURES = str.maketrans({"\ufb00": "ff", "\ufb01": "fi", "\ufb02": "fl", "\ufb03": "ffi", "\ufb04": "ffl"})


def pdf(data: bytes) -> Document:
    pypdf = _optional("pypdf", "a PDF", "pdf")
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


def _optional(module: str, what: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unreadable(f"is {what} (install Perdure with its [{extra}] extra to read it)") from None


class _BlockTokens(list[Any]):
    """markdown-it's tokens without those of table cells, which would take gigabytes for a large sheet."""

    def append(self, token: Any) -> None:
        if token.level == 0 or (self and self[-1].type == "heading_open"):
            super().append(token)


def _markdown_lines(text: str, first: int = 1) -> list[Line]:
    """The lines of some Markdown, numbered from `first`, with headings and rows of tables marked."""
    from markdown_it import MarkdownIt

    if len(text) > MAX_CHARACTERS:
        raise Unreadable(f"has over {MAX_CHARACTERS:,} characters (split it)")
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
    **dict.fromkeys([".csv", ".tsv"], csv),
}
READERS: dict[str, Callable[[bytes], Document]] = {
    **TEXT_READERS,
    ".pdf": pdf,
    ".docx": partial(office, "docx"),
    ".xlsx": excel,
    ".pptx": partial(office, "pptx"),
}

OTHER_DOCUMENTS = (".doc", ".xls", ".ppt", ".xlsm", ".odt", ".ods", ".odp", ".rtf")
"""People expect these to be searched, so each is named when it is skipped."""

_KEPT_TAG = re.compile(r"</?su[bp]>|<br>")


def searchable(text: str) -> str:
    """The text whose words find a passage: H<sub>2</sub>O is found as H2O, and m<sup>2</sup> as m and 2."""
    return _KEPT_TAG.sub(lambda tag: "" if "sub" in tag[0] else " ", text)
