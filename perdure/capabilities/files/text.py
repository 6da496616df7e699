"""A file's text, changed so that its encoding, its mark and its line ends stay."""

import codecs
import difflib
import re
from collections import Counter

from perdure.capabilities.decoding import encoding_of, text_of
from perdure.kernel.core.errors import InvalidInput

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_END = re.compile(r"\r\n|\r|\n")


def readable(path: str, data: bytes) -> str:
    if (text := text_of(data)) is None:
        raise InvalidInput(f"{path} is not a text file.")
    return text


def lines(text: str) -> list[str]:
    """`str.splitlines` would also split at a form feed, which no diff does."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def with_line_feeds(text: str) -> str:
    return _END.sub("\n", text)


def rewritten(path: str, data: bytes, text: str) -> bytes:
    """`text` in the form of `data`. A line that stays keeps its end, and a new one gets the commonest."""
    encoding = encoding_of(data) or "utf-8"
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
    encoding = encoding.removesuffix("-sig")
    try:
        stored = data.decode(encoding)
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is in an unknown encoding, so a change could damage it.") from None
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
    if text_of(written) != text:
        raise InvalidInput(f"{path} would not read back as that text in {encoding}. Write it another way.")
    return written


def unified(path: str, before: str | None, after: str | None) -> str:
    """None stands for no file."""
    tab = "\t" * (" " in path)  # it tells `patch` where the name ends
    old = "/dev/null" if before is None else f"a/{path}{tab}"
    new = "/dev/null" if after is None else f"b/{path}{tab}"
    hunks = list(difflib.unified_diff(lines(before or ""), lines(after or "")))[2:]
    ended = (each if each.endswith("\n") else f"{each}\n\\ No newline at end of file\n" for each in hunks)
    return f"--- {old}\n+++ {new}\n{''.join(ended)}"
