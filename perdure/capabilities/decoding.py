"""Text files as people save them."""

import codecs
import re

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_FOREIGN_RUN = re.compile(rb"(?:[\x80-\xff][\x40-\x7e]?){5,}")
_ASCII = bytes(range(128))
MISREAD = "was read as Windows-1252, but seems to be in another encoding (save it as UTF-8)"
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


def seems_misread(data: bytes) -> bool:
    """Western text has its accents far apart. Other scripts have whole words of bytes above ASCII."""
    if encoding_of(data) != "cp1252":
        return False
    sample = data[: 2**20]
    runs = (run.translate(None, _ASCII) for run in _FOREIGN_RUN.findall(sample))
    # A row of dashes or dots is no word.
    return 3 * sum(len(run) for run in runs if len(set(run)) > 2) > len(sample.translate(None, _ASCII))


def text_of(data: bytes) -> str | None:
    """With line feeds for all line ends. None means that this is not text."""
    encoding = encoding_of(data)
    return encoding and data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
