"""A typed answer as data, while the model is still writing it."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

GROWTH = 32
"""The text is parsed again once it has grown by one part in so many.

Each event holds the whole object so far, so one for every delta would cost the square of the reply's length.
This way they add up to at most 34 times its length.
"""


class PartialOutput:
    """Parses the text of one try of a model call. If it is `wrapped`, the answer is `{"value": ...}`."""

    def __init__(self, wrapped: bool) -> None:
        self._wrapped = wrapped
        self._parts: list[str] = []
        self._length = 0
        self._parse_at = 1
        self._shown: Any = None

    def add(self, offset: int, text: str) -> Iterator[Any]:
        """The answer so far, if it is time to show it. Text after a gap is passed over."""
        if offset <= self._length < offset + len(text):
            self._parts.append(text[self._length - offset :])
            self._length = offset + len(text)
            if self._length >= self._parse_at:
                self._parse_at = self._length + self._length // GROWTH + 1
                yield from self._changed("".join(self._parts))

    def finish(self, text: str) -> Iterator[Any]:
        """The whole answer, for a reader who has had a part of it."""
        if self._shown is not None:
            yield from self._changed(text)

    def _changed(self, text: str) -> Iterator[Any]:
        value = self._parsed(text)
        if value is not None and value != self._shown:
            self._shown = value
            yield value

    def _parsed(self, text: str) -> Any:
        start = 0 if text.lstrip().startswith("[") else text.find("{")  # a remark or a fence may come first
        if start < 0:
            return None
        try:
            value = from_json(text[start:].encode(), allow_partial="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return None
        if self._wrapped and isinstance(value, dict) and value.keys() <= {"value"}:
            return value.get("value")
        return value
