"""Word and PowerPoint files as HTML in which each part can be understood away from its page.

The converter's own Markdown leaves merged cells empty, and puts a page's footer under whichever heading comes
last. Its HTML marks both, so they are mended there.
"""

import re
from copy import copy
from typing import Any
from zipfile import BadZipFile

from perdure.capabilities.knowledge.converting import check_size, library
from perdure.capabilities.knowledge.packages import Package
from perdure.capabilities.reading import Unreadable

MAX_COLUMNS = 100
"""That one merged cell is repeated over. Word and PowerPoint allow a table fewer."""

# At one of its own limits the converter raises nothing, and leaves a note like these in the text.
_CUT_SHORT = re.compile(r"document truncated\]|output truncated: the document")

_HIDDEN_SLIDE = re.compile(rb"""<(?:\w+:)?sld\s[^<>]*\bshow=["'](?:0|false)""")
_EMPTY_SLIDE = b'<p:sld xmlns:p="http://schemas.openxmlformats.org/presentationml/2006/main"></p:sld>'


def as_html(data: bytes, format: str) -> tuple[str, list[str]]:
    """Gives the HTML, and a name for each hidden part that is left out of it."""
    converter = library("office_oxide")
    hidden: list[str] = []
    try:
        if format == "pptx":
            data, hidden = _without_hidden_slides(data)
        html = converter.Document.from_bytes(data, format).to_html()
    except (BadZipFile, KeyError, converter.OfficeOxideError) as error:
        raise Unreadable(f"is damaged, locked or not a .{format} file ({str(error)[:200]})") from None
    if _CUT_SHORT.search(html):
        raise Unreadable("is too large or too deeply nested to be read whole (split it)")
    page = library("bs4").BeautifulSoup(html, "html.parser")
    for paragraph in page.find_all("p"):
        if not paragraph.contents:  # merging leaves these in a cell, where each would become a line break
            paragraph.decompose()
    _repeat_merged_cells(page)
    _set_margins_apart(page)
    return str(page), hidden


def _without_hidden_slides(data: bytes) -> tuple[bytes, list[str]]:
    package = Package(data)
    hidden = []
    for number, (_, path) in enumerate(package.listed("ppt/presentation.xml", "sldId"), 1):
        if _HIDDEN_SLIDE.search(package.parts[path]):
            package.parts[path] = _EMPTY_SLIDE
            package.unlink(path)  # from its notes
            hidden.append(f"slide {number}")
    return package.packed(), hidden


def _repeat_merged_cells(page: Any) -> None:
    """Write a merged cell in each place that it covers, as any of its rows may begin a passage."""
    added = 0
    for table in page.find_all("table"):
        rows = [row for row in table.find_all("tr") if row.find_parent("table") is table]
        covered: list[dict[int, Any]] = [{} for _ in rows]
        for number, row in enumerate(rows):
            cells = row.find_all(["td", "th"], recursive=False)
            is_title = len(cells) == 1 and not covered[number]
            column = 0
            for cell in cells:
                while column in covered[number]:
                    column += 1
                height = int(cell.attrs.pop("rowspan", 1))
                width = 1 if is_title else min(int(cell.attrs.pop("colspan", 1)), MAX_COLUMNS)
                for places in covered[number : number + height]:
                    places.update(dict.fromkeys(range(column, column + width), cell))
                if height * width > 1:
                    added += (min(height, len(rows)) * width - 1) * len(str(cell))
                    check_size(added)
                column += width
            row.clear()
            for _, cell in sorted(covered[number].items()):
                row.append(copy(cell) if cell.parent else cell)


def _set_margins_apart(page: Any) -> None:
    """Headers and footers belong to no section, so they get one of their own, with each text once."""
    margins = {each.get_text().strip(): each.extract() for each in page.find_all(["header", "footer"])}
    margins.pop("", None)
    if margins:
        page.extend([page.new_tag("h1", string="Page headers and footers"), *margins.values()])
