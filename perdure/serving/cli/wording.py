"""Values, durations and usage in a few words each."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.usage import Usage

BRIEF = 160
"""The characters of a value that a listing shows: two lines of a narrow terminal."""
EXPLAINED = 400
"""The same for an error or a reason, whose cause comes after the names of the run and the model."""

_UNITS = [("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)]


def literal(value: Any) -> str:
    return json.dumps(plain(value), ensure_ascii=False)


def text(value: Any) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else literal(value)


def brief(words: str, limit: int = BRIEF) -> str:
    line = " ".join(words.split())
    return line if len(line) <= limit else f"{line[: limit - len('...')]}..."


def pairs(fields: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name if str(name).isidentifier() else literal(name)}={literal(value)}"
        for name, value in fields.items()
    )


def call(tool: str, arguments: Mapping[str, Any]) -> str:
    return f"{tool}({pairs(arguments)})"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)  # two machines' clocks may disagree
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.2f}s"
    first = next(place for place, (_, size) in enumerate(_UNITS) if seconds >= size)
    (large, large_size), (small, small_size) = _UNITS[first : first + 2]
    return f"{seconds // large_size:.0f}{large}{seconds % large_size // small_size:02.0f}{small}"


def moment(at: datetime | float) -> str:
    """A date and time in the local time zone."""
    when = at if isinstance(at, datetime) else datetime.fromtimestamp(at, UTC)
    return f"{when.astimezone():%Y-%m-%d %H:%M:%S}"


def cost(dollars: float | None) -> str:
    if dollars is None:
        return "unknown"
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    return f"${dollars:,.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def usage(used: Usage) -> str:
    cached = f" ({used.cache_read_tokens:,} cached)" if used.cache_read_tokens else ""
    price = "cost unknown" if used.cost is None else cost(used.cost)
    return f"{count(used.input_tokens, 'token')} in{cached}, {used.output_tokens:,} out, {price}"


def none_in(tenant: str, what: str) -> str:
    return f"No {what} in the tenant {tenant}. To look in another, add --tenant NAME."
