"""Gives an Excel workbook's converter what it would pass over.

The converter that gets times, durations and codes such as 01234 right reads only visible cells. But a filter
that was left on hides most of a sheet's rows, and people put facts in notes and text boxes too.
"""

import io
import re
from typing import NamedTuple
from xml.etree import ElementTree
from zipfile import ZipFile

from perdure.capabilities.reading import Unreadable

MAX_UNPACKED_BYTES = 256 * 2**20
"""A workbook is unpacked in memory. Its XML is about ten times the size of its text."""

_HIDING = re.compile(rb'(<(?:\w+:)?(?:row|col|sheet)\b[^<>]*?)\s(?:hidden|state)="\w+"')
_HAS_NOTES = re.compile(r"xl/(comments|drawings/drawing)[\w/]*\.xml")


class Workbook(NamedTuple):
    unhidden: bytes
    """The file with every sheet, row and column visible."""
    sheets: list[str]
    notes: list[str]
    """The text of each note on a cell, and of each paragraph in a text box."""


def opened(data: bytes) -> Workbook:
    unhidden = io.BytesIO()
    notes: list[str] = []
    with ZipFile(io.BytesIO(data)) as source, ZipFile(unhidden, "w") as target:
        if sum(each.file_size for each in source.infolist()) > MAX_UNPACKED_BYTES:
            raise Unreadable(f"has over {MAX_UNPACKED_BYTES:,} bytes once unpacked (split it)")
        for name in dict.fromkeys(source.namelist()):
            part = source.read(name)
            target.writestr(name, _HIDING.sub(rb"\1", part) if name.endswith(".xml") else part)
            if _HAS_NOTES.fullmatch(name):
                root = ElementTree.fromstring(part)
                notes += map(_text, [*root.iterfind(".//{*}comment"), *root.iterfind(".//{*}p")])
        sheets = ElementTree.fromstring(source.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    return Workbook(unhidden.getvalue(), [each.get("name", "") for each in sheets], notes)


def _text(note: ElementTree.Element) -> str:
    text = "".join(each.text or "" for each in note.iterfind(".//{*}t"))
    cell = note.get("ref")
    return " ".join((f"{cell}: {text}" if cell else text).split())
