"""Text files as people save them."""

import codecs
import re

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def encoding_of(data: bytes) -> str | None:
    """None means that this is not text."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in (start := data[:4096]):
        # UTF-16 with no mark shows as a zero in every other byte, at least in Latin scripts.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 50:
            return "utf-16-le" if odd > even else "utf-16-be"
        return None
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def text_of(data: bytes) -> str | None:
    """With line feeds for all line ends. None means that this is not text."""
    encoding = encoding_of(data)
    return encoding and data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
