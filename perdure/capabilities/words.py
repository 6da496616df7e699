"""From text to the terms of keyword search. It is done here so that every database finds the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

import snowballstemmer  # type: ignore[import-untyped]

MAX_QUERY_TERMS = 64
"""Each term is a look-up in the index, and a whole message may be given as the query."""
_MAX_TERM = 64
"""In characters. A longer word is a hash or encoded data, and its beginning is enough to find it."""
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # their vowel signs are not letters to `\w`
_WORD = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[{_INDIC}])+)")
# What people leave out when they type a query. Indic and Thai vowel signs are never left out, so they stay.
_OPTIONAL_MARKS = re.compile(
    "[\u0300-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u0483-\u0489"  # accents
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"  # Hebrew points
    "\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06ed\u08d3-\u08ff"  # Arabic vowels and stretching
    "\u0711\u0730-\u074a"  # Syriac vowels
    "\u00ad\u200d\u2060\ufe00-\ufe0f]"  # soft hyphens, joiners and variation selectors, which are invisible
)
_COMMON = frozenset(
    re.findall(
        r"\w+",
        """a about am an and any are as at be been but by can could d did do does for from had has have he her
        him his how i if in is it its ll m me my of on or our re s she should so t that the their them there
        they this to ve was we were what when where which who why with would you your""",
    )
)


def _words(text: str) -> Iterator[str]:
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    plain = unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", decomposed))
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
    """The terms of a text, each with its weight.

    Repeats and brevity add at most a third, so they never outweigh one more word of the same rarity.
    """
    counts = Counter(map(_stem, _words(text)))
    damping = 0.5 + counts.total() / 100
    return {term: 0.75 + 0.25 * count / (count + damping) for term, count in counts.items()}


def query_terms(query: str) -> list[str]:
    """The terms to search for. Words such as "the" count only in a query that has no others."""
    words = list(dict.fromkeys(_words(query)))
    telling = [word for word in words if word not in _COMMON] or words
    return list(dict.fromkeys(map(_stem, telling)))[:MAX_QUERY_TERMS]
