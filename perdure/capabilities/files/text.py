"""A file's text, changed so that its encoding, its mark and its line ends stay."""

import codecs
import difflib
import re
from collections import Counter

from perdure.kernel.core.errors import InvalidInput
from perdure.text import Decoded, decode, with_line_feeds

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_END = re.compile(r"\r\n|\r|\n")


def readable(path: str, data: bytes) -> Decoded:
    if (decoded := decode(data)) is None:
        raise InvalidInput(f"{path} is not a text file.")
    return decoded


def lines(text: str) -> list[str]:
    """The lines, with their ends. `str.splitlines` would also split at a form feed, which no diff does."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def rewritten(path: str, data: bytes, text: str) -> bytes:
    """`text` in the form of `data`. A line that stays keeps its end, and a new one gets the commonest."""
    encoding = readable(path, data).encoding
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
    encoding = encoding.removesuffix("-sig")
    try:
        stored = data.decode(encoding)
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is in an unknown encoding, so a change could damage it.") from None
    if stored.encode(encoding) != data:  # some encodings have two spellings of one character
        raise InvalidInput(f"{path} is in {encoding}, and a change could damage it. Save it as UTF-8.")
    mark = "\ufeff" * stored.startswith("\ufeff")
    ends = Counter(_END.findall(stored))
    usual = max(ends, key=ends.__getitem__, default="\n")
    result = [line.replace("\n", usual) for line in lines(text)]
    if len(ends) > 1:
        old = _LINE.findall(stored.removeprefix(mark))
        matcher = difflib.SequenceMatcher(None, [*map(with_line_feeds, old)], lines(text))
        for source, target, size in matcher.get_matching_blocks():
            result[target : target + size] = old[source : source + size]
    try:
        written = (mark + "".join(result)).encode(encoding)
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{path} is in {encoding}, which has no {error.object[error.start]!r}. Write it another way."
        ) from None
    read_back = decode(written)
    # A guess may change with any edit, while the bytes stay right for whoever wrote the file.
    if read_back is None or (read_back.text != text and not read_back.is_guess):
        raise InvalidInput(f"{path} would not read back as that text in {encoding}. Write it another way.")
    return written


def unified(path: str, before: str | None, after: str | None) -> str:
    """The unified diff of one file. None stands for no file."""
    tab = "\t" * (" " in path)  # it tells `patch` where the name ends
    old = "/dev/null" if before is None else f"a/{path}{tab}"
    new = "/dev/null" if after is None else f"b/{path}{tab}"
    hunks = list(difflib.unified_diff(lines(before or ""), lines(after or "")))[2:]
    ended = (each if each.endswith("\n") else f"{each}\n\\ No newline at end of file\n" for each in hunks)
    return f"--- {old}\n+++ {new}\n{''.join(ended)}"
