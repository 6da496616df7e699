"""Bytes to text, for every file that a person saves: documents, skills, `.env` and `perdure.toml`.

A file does not say which encoding it is in, and editors differ. chardet decides, in one call. It is sure of
Unicode. Among the older encodings it goes by statistics, and a few accented letters are too little to go by,
so the result says when it is a guess. A reader of documents then warns, and a reader of settings refuses.

It lies beside the kernel: capabilities and adapters both need it, and the kernel imports no library.
"""

import re
from typing import NamedTuple

MIN_CONFIDENCE = 0.2
"""chardet's own threshold for an answer. Its wrong answers for short texts have scored under 0.1."""

# Colour codes and the end mark of DOS are part of text, but chardet would count them as signs of binary data.
_WITHOUT_CONTROLS = bytes.maketrans(b"\x1b\x1a", b"  ")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Decoded(NamedTuple):
    text: str
    """The file's text, with a line feed for every line end and no byte order mark."""
    encoding: str
    """The name of Python's codec."""
    is_guess: bool
    """True if the characters outside ASCII may be the wrong ones."""

    @property
    def warning(self) -> str:
        """Empty, or the rest of a sentence that begins with the file's name."""
        if not self.is_guess:
            return ""
        return f"was read as {self.encoding}, but may be in another encoding (save it as UTF-8)"


def decode(data: bytes) -> Decoded | None:
    """The text of a file, or None if the bytes are not text."""
    import chardet  # not at the top, as a program that reads no file should not wait for it

    found = chardet.detect(
        data.translate(_WITHOUT_CONTROLS),
        # The other eras are mainframes, DOS and old Macs, whose encodings win on short texts by chance.
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
        max_bytes=len(data) + 1,  # the first accent may be on the last line
        prefer_superset=True,
        compat_names=False,
    )
    encoding = found["encoding"]
    if encoding is None:
        return None
    if encoding == "cp1252" and data.isascii():  # chardet's superset of ASCII, which takes too few edits
        encoding = "utf-8"
    text = data.decode(encoding, "replace")
    is_guess = not encoding.startswith("utf") and found["confidence"] < MIN_CONFIDENCE
    return Decoded(with_line_feeds(text).lstrip("\ufeff"), encoding, is_guess)


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def storable(text: str) -> str:
    """The text without NULs and lone surrogates, which databases refuse."""
    return _UNSTORABLE.sub("\ufffd", text)
