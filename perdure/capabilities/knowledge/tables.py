"""Rows of cells as Markdown, and the rows of a CSV file. Neither a sheet nor a CSV file marks its header."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice, pairwise

from perdure.capabilities.knowledge.converting import check_size, library
from perdure.capabilities.reading import Unreadable

TOP_ROWS = 20
"""How far down a table its header is looked for. Reports have a few rows of titles and notes above it."""

SAMPLE_LINES = 200
"""The lines from which a separator is detected. Detection parses them once for each candidate."""

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_COLUMN_OF_AMOUNTS = re.compile(r"[^,;\t|\n]*\n(\s*[-+]?\d[\d.]*(,\d+)?(?!\S))+\s*")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_YEAR = re.compile(r"(19|20)\d\d")


def csv_rows(text: str, separator: str | None = None) -> list[list[str]]:
    """A first line such as `sep=;`, which is Excel's way to name the separator, outranks `separator`."""
    if named := _SEPARATOR_LINE.match(text):
        separator = named[1]
        text = text[named.end() :]
    separator = separator or _detected_separator(text)
    try:
        return list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise Unreadable(f"has a cell that is too long, or a quote that is not closed ({error})") from None


def _detected_separator(text: str) -> str:
    sample = "".join(islice(io.StringIO(text), SAMPLE_LINES))
    if _COLUMN_OF_AMOUNTS.fullmatch(sample):  # under a single heading, the commas are decimal ones
        return "\t"
    dialect = library("clevercsv", "a CSV file").Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    if dialect is None:
        raise Unreadable("has no clear separator (name it in a first line, such as sep=; or sep=,)")
    return str(dialect.delimiter or "\t")  # it has one column


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """With no header there is no rule under the first row, so that it is not repeated as one."""
    rows = [row for row in rows if any(row)]
    if not rows:
        return ""
    width = max(column for row in rows for column, cell in enumerate(row, 1) if cell)
    check_size(sum(len(cell) for row in rows for cell in row) + width * len(rows))
    lines = [_line([*row[:width], *[""] * (width - len(row))]) for row in rows]
    if not _begins_with_data(rows[:TOP_ROWS]):
        lines.insert(1, _line(["---"] * width))
    return "\n".join(lines)


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _begins_with_data(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row has numbers just where the others do, and those do not name columns."""
    numbers = list(filter(_is_number, rows[0]))
    if not numbers or _are_headings(numbers):
        return False
    pairs = (pair for row in rows[1:] for pair in zip(rows[0], row, strict=False))
    return all(_is_number(top) == _is_number(cell) for top, cell in pairs if cell)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _are_headings(numbers: Sequence[str]) -> bool:
    """Columns are named after years, or after a rising series such as sizes or weights."""
    if all(_YEAR.fullmatch(each.strip()) for each in numbers):
        return True
    try:
        values = [float(each.replace(",", ".")) for each in numbers]
    except ValueError:  # such as 1.234,50, which is an amount
        return False
    return len(values) > 2 and all(left < right for left, right in pairwise(values))
