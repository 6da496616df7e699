"""An Excel workbook as Markdown: what its author shows, with what the converter would pass over.

The converter that gets times, durations and codes such as 01234 right reads only visible cells. That keeps
what somebody has hidden from whoever may search. But a filter that was left on, or a folded group, hides rows
that are no secret, so those are shown first. People put facts in notes and text boxes too.
"""

import re
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile

from perdure.capabilities.knowledge import tables
from perdure.capabilities.knowledge.converting import check_size, library
from perdure.capabilities.knowledge.packages import Package
from perdure.capabilities.reading import Unreadable

_HIDDEN_TAG = re.compile(rb'<(?:\w+:)?(row|col)\b[^<>]*?(\shidden="(?:1|true)")[^<>]*>')
_ATTRIBUTE = re.compile(rb'(\w+)="(\d+)"')
_FILTER = re.compile(rb"<(?:\w+:)?filterColumn\b")
_CELL = re.compile(r"([A-Z]+)(\d+)")


@dataclass
class _Sheet:
    xml: bytes
    is_filtered: bool
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)

    def unfolded(self) -> bytes:
        """Its XML with filters and groups opened. This also finds the rows and columns that stay hidden."""
        return _HIDDEN_TAG.sub(self._unfold, self.xml)

    def _unfold(self, tag: re.Match[bytes]) -> bytes:
        numbers = {name.decode(): int(value) for name, value in _ATTRIBUTE.findall(tag[0])}
        if numbers.get("outlineLevel") or (tag[1] == b"row" and self.is_filtered):
            return tag[0].replace(tag[2], b"")
        if tag[1] == b"row":
            self.hidden_rows.add(numbers.get("r", 0))
        else:
            self.hidden_columns.append(range(numbers["min"], numbers["max"] + 1))
        return tag[0]

    def hides(self, cell: str) -> bool:
        place = _CELL.match(cell)
        if place is None:
            return False
        column = 0
        for letter in place[1]:
            column = column * 26 + ord(letter) - ord("A") + 1
        return int(place[2]) in self.hidden_rows or any(column in each for each in self.hidden_columns)


@dataclass
class _Workbook:
    unfolded: bytes = b""
    sheets: list[str] = field(default_factory=list)
    """The names of those that are visible."""
    notes: list[str] = field(default_factory=list)
    """The text of each note on a cell, and of each paragraph in a text box."""
    hidden: list[str] = field(default_factory=list)


def as_markdown(data: bytes) -> tuple[str, list[str]]:
    """Gives the Markdown, and a name for each hidden part that is left out of it."""
    # Not the converter of the other Office files, which gives 9:30 as 0.3958 and 36 hours as a day in 1900.
    converter = library("anydoc")
    try:
        book = _opened(data)
        blocks = converter.to_document(book.unfolded, "xlsx").blocks
    except converter.ResourceLimitError:
        raise Unreadable("is too large to be read whole (split it)") from None
    except (BadZipFile, KeyError, converter.ConvertError) as error:
        raise Unreadable(f"is damaged, locked or not a .xlsx file ({str(error)[:200]})") from None
    parts = []
    if blocks and len(book.sheets) == 1:  # the converter names sheets only when there are several
        parts.append(f"## {book.sheets[0]}")
    for block in blocks:
        parts.append(tables.markdown(_rows(block.table.grid)) if block.table else f"## {_words([block])}")
        check_size(sum(map(len, parts)))
    if book.notes:
        parts.append("## Notes\n\n" + "\n".join(f"- {each}" for each in book.notes))
    return "\n\n".join(parts), book.hidden


def _rows(grid: list[list[Any]]) -> list[list[str]]:
    """A merged cell is written in each place that it covers, as any of its rows may begin a passage."""
    rows: list[list[str]] = []
    for slots in grid:
        row = [_words(slot.cell.blocks) if slot.cell else "" for slot in slots]
        is_title = sum(map(bool, row)) == 1
        rows.append(row)
        for column, slot in enumerate(slots):
            if not slot.cell and not (is_title and slot.origin_row == len(rows) - 1):
                row[column] = rows[slot.origin_row][slot.origin_col]
    return rows


def _words(parts: list[Any]) -> str:
    """The text of the converter's blocks or inlines."""
    return " ".join(_words(each.content) if each.content else _leaf(each) for each in parts)


def _leaf(part: Any) -> str:
    if part.kind == "checkbox":
        return "[x]" if part.checked else "[ ]"
    return str(part.text or "")


def _opened(data: bytes) -> _Workbook:
    package = Package(data)
    book = _Workbook()
    for entry, path in package.listed("xl/workbook.xml", "sheet"):
        name = entry.get("name", "")
        if entry.get("state", "visible") == "visible":
            _open_sheet(book, package, name, path)
        else:
            book.hidden.append(f"sheet {name!r}")
    book.unfolded = package.packed()
    return book


def _open_sheet(book: _Workbook, package: Package, name: str, path: str) -> None:
    parts = package.parts
    linked = [parts[each] for each in package.links(path).values() if each.endswith(".xml") and each in parts]
    # The filter of a range that is formatted as a table lies in that table's part.
    sheet = _Sheet(parts[path], is_filtered=any(map(_FILTER.search, [parts[path], *linked])))
    parts[path] = sheet.unfolded()
    book.sheets.append(name)
    if sheet.hidden_rows:
        book.hidden.append(f"rows of {name!r}")
    if sheet.hidden_columns:
        book.hidden.append(f"columns of {name!r}")
    for root in map(ElementTree.fromstring, linked):
        for note in [*root.iterfind(".//{*}comment"), *root.iterfind(".//{*}p")]:
            text = " ".join("".join(each.text or "" for each in note.iterfind(".//{*}t")).split())
            cell = note.get("ref", "")
            if text and not sheet.hides(cell):
                book.notes.append(f"{cell}: {text}" if cell else text)
