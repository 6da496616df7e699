"""When two calls are equal.

A retry seldom has exactly the arguments of the call before it: the body has drawn a new `ctx.uuid()`, or
read `ctx.now()` again, or a default factory has filled a field anew. Those values are blanked before the
arguments are hashed. A call gets several fingerprints, and two calls are equal if they share one.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from perdure.kernel.core.decimals import by_value
from perdure.kernel.storage.codec import Codec, Form, StoredObject

_BLANK = "<generated>"
_PREFIX = 6
"""Code often shortens a UUID. With fewer digits than this, ordinary text would match by chance."""

_HEX = re.compile(rf"[0-9a-fA-F-]{{{_PREFIX},}}")
_PARTS_OF_TEXT = re.compile(
    r"(?<!\d)(?P<day>20\d\d[-/]?\d\d[-/]?\d\d)[T _-]?(?P<time>\d\d[:-]?\d\d[:-]?\d\d)"
    r"(\.\d+|\d{6}|\d{3})?(?P<zone>Z|[+-]\d\d:\d\d)?(?!\d)"
    r"|(?<!\d)(?P<clock>\d\d:\d\d:\d\d)(\.\d+)?(?!\d)"
    # 13 digits hold a time in milliseconds, and `_scaled` leaves at least four.
    r"|(?<![\d.])(\d{1,13}\.\d+|\d{4,13})(?!\d)"
)


def normalized(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments without what a model varies: defaults spelt out, and how a number is written."""
    properties = schema.get("properties", {})
    kept = {}
    for name, value in arguments.items():
        rules = properties.get(name)
        if isinstance(rules, Mapping):
            if type(value) in (str, float) and rules.get("type") in ("integer", "number"):
                value = _number(value)
            if "default" in rules and rules["default"] == value:
                continue
        kept[name] = value
    return kept


def _number(value: str | float) -> Any:
    try:
        number = Decimal(str(value))
        # The bound keeps "1e999999999" from becoming an integer of that many digits.
        return int(number) if number.adjusted() < 100 and number == int(number) else float(number)
    except (ArithmeticError, ValueError):
        return value


def of_step(codec: Codec, run_id: str, key: str) -> list[str]:
    """The fingerprint of a call under `ctx.step`, which stays the same whatever arguments mended code gives
    it.
    """
    return [codec.digest([run_id, key])[:20]] if key.startswith("tool:step:") else []


class Generated:
    """The values that a body has had from `ctx.uuid()`, `ctx.now()` and `ctx.random()`."""

    def __init__(self) -> None:
        self._uuids: dict[str, str] = {}
        """Their hex digits, by prefix."""
        self._numbers: set[float] = set()
        self._seconds: set[int] = set()
        self._times_of_day: set[str] = set()
        self._latest_now: float | None = None
        self._received: set[str] = set()
        """Generated defaults in the objects that the body was handed. They tell its items apart."""

    def __bool__(self) -> bool:
        return bool(self._uuids or self._numbers or self._seconds)

    def receive(self, stored: Any) -> None:
        """Take in a value that the body is handed."""
        if isinstance(stored, StoredObject):
            self._received.update(repr(stored.state[name]) for name in stored.generated)
            self.receive(stored.state)
        elif isinstance(stored, dict | list | tuple):
            items = stored.values() if isinstance(stored, dict) else stored
            for item in items:
                self.receive(item)

    def _compared(self, stored: Any) -> Any:
        """The value with each object as its class and the fields that count, hidden ones too."""
        if isinstance(stored, dict):
            return {key: self._compared(item) for key, item in stored.items()}
        if type(stored) in (list, tuple):
            return type(stored)(map(self._compared, stored))
        if isinstance(stored, Decimal):  # a digest would see to this, but blanking first makes it text
            return by_value(stored)
        if not isinstance(stored, StoredObject):
            return stored
        if stored.form is not Form.FIELDS:
            return self._compared(stored.state)
        fields = {
            name: item
            for name, item in {**stored.state, **stored.extra}.items()
            if (repr(item) in self._received if name in stored.generated else name not in stored.defaulted)
        }
        return [stored.classes[0].rpartition(":")[2], self._compared(fields)]

    def add(self, recorded: Any) -> None:
        """Take in a value as it is recorded: a UUID as text, a random number below 1, or a time."""
        if isinstance(recorded, str):
            digits = UUID(recorded).hex
            self._uuids[digits[:_PREFIX]] = digits
        elif isinstance(recorded, int | float) and recorded < 1:
            self._numbers.update([recorded, *_scaled(recorded)])
        elif isinstance(recorded, int | float):
            now = datetime.fromtimestamp(recorded, UTC)
            self._latest_now = now.timestamp()
            self._seconds.add(int(self._latest_now))
            self._times_of_day.add(f"{now:%H:%M:%S}")

    def fingerprints(self, codec: Codec, name: str, *forms: Mapping[str, Any]) -> list[str]:
        """One call's fingerprints. `forms` are its arguments as they were asked for, and as validated."""
        variants = [self._compared(each) for each in forms]
        if self:
            plain = [codec.plain(each) for each in variants]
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
            text = _HEX.sub(self._without_uuids, value) if self._uuids else value
            return _PARTS_OF_TEXT.sub(lambda part: self._blanked_text(part, relative_to), text)
        if isinstance(value, int | float) and self._is_generated(value):
            return _BLANK
        return value

    def _is_generated(self, number: float) -> bool:
        # A reading of the clock may be given in seconds or in milliseconds.
        return number in self._numbers or int(number) in self._seconds or number // 1000 in self._seconds

    def _without_uuids(self, found: re.Match[str]) -> str:
        """A UUID may stand anywhere in a run of hex digits, as in f"invoice{id.hex}" or f"100234-{id}"."""
        text = found[0].lower()
        kept = []
        position = 0
        while position < len(text):
            if digits := self._uuids.get(text[position : position + _PREFIX]):
                rest = text[position : position + len(str(UUID(digits)))]
                position += max(_shared_length(rest, each) for each in (digits, str(UUID(digits))))
                kept.append(_BLANK)
            else:
                kept.append(found[0][position])
                position += 1
        return "".join(kept)

    def _blanked_text(self, part: re.Match[str], relative_to: float | None) -> str:
        text = part[0]
        if part["clock"]:
            return _BLANK if part["clock"] in self._times_of_day else text
        if not part["time"]:
            return _BLANK if self._is_generated(float(text)) else text
        day, time = (re.sub(r"\D", "", part[name]) for name in ("day", "time"))
        try:
            # `ctx.now()` is in UTC, also where the body has dropped its zone.
            seconds = datetime.fromisoformat(f"{day}T{time}{part['zone'] or 'Z'}").timestamp()
        except ValueError:
            return text
        if relative_to is not None:
            return f"{_BLANK}{int(seconds) - int(relative_to):+}"
        return _BLANK if int(seconds) in self._seconds else text


def _scaled(fraction: float) -> list[int]:
    """The whole numbers that code makes of a random one. Small ones would match amounts by chance."""
    return [number for power in range(5, 13) if (number := int(fraction * 10**power)) >= 1000]


def _shared_length(one: str, other: str) -> int:
    """The number of characters with which both begin."""
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return length
