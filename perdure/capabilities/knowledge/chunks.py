"""Cuts a document into chunks that can be searched and cited.

A model sees one chunk without its neighbours, so each must make sense alone. A chunk therefore names the
headings that it is under, never spans two sections or two pages, and repeats the header of a table whose
rows it holds.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest
from statistics import median_high
from typing import NamedTuple

from perdure.capabilities.knowledge.documents import Document, Line
from perdure.capabilities.knowledge.tables import TOP_ROWS

SIZE = 1000
"""In characters. Small embedding models read about this much."""

MAX_HEADING = 120
"""A longer heading is a paragraph with the wrong style, and is kept as text."""

MAX_TABLE_HEADER = SIZE // 2
"""A longer header would leave too little of each chunk for rows."""

_CELL_BORDER = re.compile(r"(?<!\\)\|")


@dataclass(frozen=True, slots=True)
class Chunk:
    text: str
    place: str
    """Such as "lines 3-9", "page 2" or "part 4"."""
    heading: str
    """The headings that the chunk is under, from the outermost."""


class _Piece(NamedTuple):
    """A line, a table's header, or as much of a long line as fits in a chunk."""

    text: str
    number: int
    header: str = ""
    """The lines to repeat above this piece if it begins a chunk."""


def chunks(document: Document) -> Iterator[Chunk]:
    unit = document.unit
    count = 0
    for heading, section in _sections(document):
        for pieces in _packed(_pieces(section)):
            filled = [each for each in pieces if each.text]
            if not filled:
                continue
            count += 1
            first = count if unit == "part" else filled[0].number
            last = count if unit == "part" else filled[-1].number
            place = f"{unit} {first}" if first == last else f"{unit}s {first}-{last}"
            text = pieces[0].header + "\n".join(each.text for each in pieces)
            yield Chunk(text.strip("\n"), place, heading)


def _sections(document: Document) -> Iterator[tuple[str, list[Line]]]:
    """The lines between one heading or page break and the next, with the headings above them."""
    above: list[Line] = []
    section: list[Line] = []

    def ended(by_level: int = 0) -> tuple[str, list[Line]]:
        # A heading with nothing under it is itself the text, unless a subsection carries it on.
        bare = above and by_level <= above[-1].level and not any(each.text.strip() for each in section)
        return " > ".join(each.text for each in above), above[-1:] if bare else section

    for line in document.lines:
        if line.level and len(line.text) <= MAX_HEADING:
            yield ended(line.level)
            above = [*(each for each in above if each.level < line.level), line]
            section = []
            continue
        if document.unit == "page" and section and section[-1].number != line.number:
            yield ended()
            section = []
        section.append(line)
    yield ended()


def _packed(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Groups of up to `SIZE` characters, which end between paragraphs where they can."""
    held: list[_Piece] = []
    size = 0
    for piece in pieces:
        while held and len(held[0].header) + size + len(piece.text) > SIZE:
            # A gap in the first third would leave a chunk too short to be of use.
            gaps = [at for at, each in enumerate(held) if not each.text and at > len(held) / 3]
            cut = gaps[-1] if gaps else len(held)
            yield held[:cut]
            held = held[cut + 1 :]
            size = sum(len(each.text) + 1 for each in held)
        held.append(piece)
        size += len(piece.text) + 1
    yield held


def _pieces(section: list[Line]) -> Iterator[_Piece]:
    for table, lines in groupby(section, key=lambda line: line.table):
        if table:
            yield from _table(list(lines))
        else:
            for line in lines:
                yield from _split(line.text, line.number)


def _table(lines: list[Line]) -> Iterator[_Piece]:
    """A table's rows, each with the header that says what its cells mean."""
    rule = lines.pop(1)
    rows = [row for row in lines if any(_cells(row))]
    if not rows:
        return
    start, end = _header_span([_cells(row) for row in rows[:TOP_ROWS]])
    for title in rows[:start]:
        yield from _split(" ".join(filter(None, _cells(title))), title.number)
    header_rows = rows[start:end]
    header = "".join(f"{row.text.strip()}\n" for row in [header_rows[0], rule, *header_rows[1:]])
    columns = zip_longest(*map(_cells, header_rows), fillvalue="")
    names = [" ".join(filter(None, dict.fromkeys(column))) for column in columns]
    repeats = len(header) <= MAX_TABLE_HEADER
    if repeats:
        yield _Piece(header.rstrip(), header_rows[0].number)
    else:
        yield from _split(", ".join(filter(None, names)), header_rows[0].number)
    for row in rows[end:]:
        text = row.text.strip()
        if repeats and len(header) + len(text) <= SIZE:
            yield _Piece(text, row.number, header)
        else:
            yield from _wide_row(names, row)


def _header_span(rows: list[list[str]]) -> tuple[int, int]:
    """Where a table's header starts and ends. In a spreadsheet it need not be the first row, or one row.

    Titles above the header fill one cell. Names of groups of columns fill fewer cells than most rows do.
    The first column is not counted for that, as its own heading is often left out.
    A name that was merged over a group fills each of its cells, and the next row tells those columns apart.
    """
    filled = [sum(map(bool, cells[1:])) for cells in rows]
    usual = median_high([count for count in filled if count] or [0])
    last = next(at for at, count in enumerate(filled) if count >= usual)
    first = next((at for at in range(last) if sum(map(bool, rows[at])) > 1), last)
    if last + 1 < len(rows) and _divides(rows[last], rows[last + 1]):
        last += 1
    return first, last + 1


def _divides(names: list[str], below: list[str]) -> bool:
    neighbours = zip(pairwise(names), pairwise(below), strict=False)
    return any(
        name and name == next_name and cell != next_cell
        for (name, next_name), (cell, next_cell) in neighbours
    )


def _wide_row(names: list[str], row: Line) -> Iterator[_Piece]:
    """A row that does not fit under its header, as a line of "name: value" for each cell."""
    pairs = [
        (f"{name[:MAX_HEADING]}: " if name else "", value)
        for name, value in zip_longest(names, _cells(row), fillvalue="")
        if value
    ]
    label = ""
    for name, value in pairs:
        for piece in _split(value, row.number, SIZE - len(label) - len(name)):
            yield _Piece(name + piece.text, row.number, label)
        # The first cell says which row this is, so each later chunk of the row repeats it.
        label = label or f"{name}{value[:MAX_HEADING]}\n"
    yield _Piece("", row.number)


def _cells(row: Line) -> list[str]:
    inner = row.text.strip().removeprefix("|").removesuffix("|")
    return [cell.strip() for cell in _CELL_BORDER.split(inner)]


def _split(text: str, number: int, size: int = SIZE) -> Iterator[_Piece]:
    """A line in pieces of up to `size` characters, each ending with a sentence or else with a word."""
    text = text.rstrip()
    start = 0
    while len(text) - start > size:
        ends = (text.rfind(mark, start + size // 2, start + size) for mark in (". ", "\u3002", " "))
        end = next((each + 1 for each in ends if each >= 0), start + size)
        yield _Piece(text[start:end].strip(), number)
        start = end
    yield _Piece(text[start:].strip() if start else text, number)
