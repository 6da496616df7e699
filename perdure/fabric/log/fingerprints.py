"""When two calls are equal.

A retry seldom has exactly the arguments of the call before it: the body has drawn a new `ctx.uuid()`, or
read `ctx.now()` again. Those values are blanked before the arguments are hashed. A call gets several
fingerprints, and two calls are equal if they share one.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

from perdure.kernel.storage.codec import Codec

_BLANK = "<generated>"
_PREFIX = 6
"""Code often shortens a UUID. With fewer digits than this, ordinary text would match by chance."""

_PARTS_OF_TEXT = re.compile(
    r"(?P<time>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?)"
    r"|(?P<number>(?<![\w.])\d+\.\d+(?![\w.]))"
    rf"|(?P<hex>[0-9a-fA-F]{{{_PREFIX},}}(-[0-9a-fA-F]{{4,}})*)"
)


class Generated:
    """The values that a body has had from `ctx.uuid()`, `ctx.now()` and `ctx.random()`."""

    def __init__(self) -> None:
        self._uuids: dict[str, str] = {}
        """Their hex digits, by prefix."""
        self._numbers: set[float] = set()
        self._seconds: set[int] = set()
        self._latest_now: float | None = None

    def add(self, value: Any) -> None:
        if isinstance(value, UUID):
            self._uuids[value.hex[:_PREFIX]] = value.hex
        elif isinstance(value, datetime):
            self._latest_now = value.timestamp()
            self._seconds.add(int(self._latest_now))
        else:
            self._numbers.add(value)

    def fingerprints(self, codec: Codec, name: str, *forms: Mapping[str, Any]) -> list[str]:
        """`forms` are one call's arguments: as they were asked for, and as they were validated."""
        variants: list[Any] = list(forms)
        if self._uuids or self._numbers or self._seconds:
            plain = [codec.plain(each) for each in forms]
            variants += [self._blanked(each, None) for each in plain]
            if self._latest_now is not None:
                # A deadline such as `ctx.now() + timedelta(hours=1)` is as generated as the reading itself.
                variants += [self._blanked(each, self._latest_now) for each in plain]
        return sorted({codec.digest([name, each])[:20] for each in variants})

    def _blanked(self, value: Any, relative_to: float | None) -> Any:
        if isinstance(value, dict):
            return {key: self._blanked(item, relative_to) for key, item in value.items()}
        if isinstance(value, list):
            return [self._blanked(item, relative_to) for item in value]
        if isinstance(value, str):
            return _PARTS_OF_TEXT.sub(lambda part: self._blanked_text(part, relative_to), value)
        if isinstance(value, int | float) and self._is_generated(value):
            return _BLANK
        return value

    def _is_generated(self, number: float) -> bool:
        # A reading of the clock may be given in seconds or in milliseconds.
        return number in self._numbers or int(number) in self._seconds or number // 1000 in self._seconds

    def _blanked_text(self, part: re.Match[str], relative_to: float | None) -> str:
        text = part[0]
        if part["time"]:
            return self._blanked_time(text, relative_to)
        if part["number"]:
            return _BLANK if self._is_generated(float(text)) else text
        digits = text.replace("-", "").lower()
        if (uuid := self._uuids.get(digits[:_PREFIX])) and uuid.startswith(digits[: len(uuid)]):
            return _BLANK + digits[len(uuid) :]
        # 13 digits hold a time in milliseconds.
        return _BLANK if text.isdigit() and len(text) <= 13 and self._is_generated(int(text)) else text

    def _blanked_time(self, text: str, relative_to: float | None) -> str:
        try:
            moment = datetime.fromisoformat(text)
            # `ctx.now()` is in UTC, also where the body has dropped its zone.
            seconds = (moment if moment.tzinfo else datetime.fromisoformat(text + "Z")).timestamp()
        except ValueError:
            return text
        if relative_to is not None:
            return f"{_BLANK}{int(seconds) - int(relative_to):+}"
        return _BLANK if int(seconds) in self._seconds else text
