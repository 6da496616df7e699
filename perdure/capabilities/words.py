"""From text to the terms of keyword search. It is done here so that every database finds the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import snowballstemmer  # type: ignore[import-untyped]

MAX_QUERY_TERMS = 64
_MAX_TERM = 64
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")
_ACCENT = re.compile("[\u0300-\u036f]")
_COMMON = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been but by can could d did do does for from had has have he her
        him his how i if in is it its ll m me my of on or our re s she should so t that the their them there
        they this to ve was we were what when where which who why with would you your""",
    )
)


def _words(text: str) -> Iterator[str]:
    plain = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))
    for run, word in _WORD.findall(plain):
        if word:
            yield word[:_MAX_TERM]
        else:  # a script with no spaces is found by its characters and their pairs
            for at in range(len(run)):
                yield from {run[at], run[at : at + 2]}


@lru_cache(50_000)
def _stem(word: str) -> str:
    # A stemmer has state, so threads cannot share one.
    return str(snowballstemmer.stemmer("english").stemWord(word))


def weighted(text: str) -> dict[str, float]:
    """Repeats and brevity add at most a third, so they never outweigh one more word of the same rarity."""
    counts = Counter(map(_stem, _words(text)))
    damping = 0.5 + counts.total() / 100
    return {term: 0.75 + 0.25 * count / (count + damping) for term, count in counts.items()}


def query_terms(query: str) -> list[str]:
    """Words such as "the" count only in a query that has no others."""
    words = list(dict.fromkeys(_words(query)))
    telling = [word for word in words if word not in _COMMON] or words
    return list(dict.fromkeys(map(_stem, telling)))[:MAX_QUERY_TERMS]
