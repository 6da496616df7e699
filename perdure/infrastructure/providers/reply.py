"""A streamed reply, read to its end."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from perdure.infrastructure.providers.pricing import Bill
from perdure.kernel.core.content import ContentBlock, Origin, ToolUse
from perdure.kernel.core.decimals import read_float
from perdure.kernel.llm.client import StopReason

ENDED_EARLY = "ended its stream before the reply was whole"


@dataclass(frozen=True, slots=True)
class Reply:
    """What a `Reader` makes of a stream. `bill` is None if the server reported no usage.

    `hosted` has an entry for each call that the provider ran: how the `type` of that tool begins.
    """

    blocks: list[ContentBlock]
    stop: StopReason
    bill: Bill | None
    model: str
    hosted: Sequence[str] = ()


class Decoder(Protocol):
    """Cuts one response into events. It raises `ModelError` for an event that is an error."""

    is_done: bool
    """Whether the server has said that no event will follow."""

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """The events that this chunk completes."""


class Reader(Protocol):
    """Builds one reply from one format's events. Both methods raise `ModelError`."""

    def feed(self, event: dict[str, Any]) -> str:
        """Take the next event, and return the text that it adds to the answer."""

    def finish(self) -> Reply:
        """The reply, if the stream reached its format's own end. A closed connection does not show that."""


def origin(**data: Any) -> Origin:
    """An origin for `Transcript.stamp` to complete."""
    return Origin("", data)


def as_text(arguments: object) -> str:
    """A call's arguments as JSON text. Some servers send them already parsed."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)


def tool_use(name: object, given: object, *, whole: bool, origin: Origin) -> ToolUse:
    """A tool call. Only a `whole` one gets arguments, since a cut can fall where the text looks complete."""
    raw = as_text(given)
    # A call without arguments is streamed as no text at all.
    arguments = json_object(_without_repeat(raw.strip()) or "{}", read_float) if whole else None
    return ToolUse(str(name or ""), arguments, raw=raw if arguments is None else "", origin=origin)


def _without_repeat(raw: str) -> str:
    """The arguments once, where a stream that repeats a call has sent them twice in a row."""
    with suppress(ValueError, RecursionError):
        first, end = json.JSONDecoder().raw_decode(raw)
        if json_object(raw[end:]) == first:
            return raw[:end]
    return raw


def without_repeated_calls(blocks: Iterable[ContentBlock]) -> Iterator[ContentBlock]:
    """Drop the calls that some gateways send again at the end of the stream, under the same id.

    An id alone does not show a repeat, as some servers give every call the same one.
    """
    seen: dict[tuple[str, str], set[str]] = {}
    for block in blocks:
        if isinstance(block, ToolUse) and block.origin and (label := block.origin.data.get("id")):
            earlier = seen.setdefault((str(label), block.name), set())
            arguments = json.dumps(block.arguments, sort_keys=True)
            if arguments in earlier or (earlier and block.arguments == {}):
                continue
            earlier.add(arguments)
        yield block


def json_object(raw: str, parse_float: Callable[[str], float] = float) -> dict[str, Any] | None:
    try:
        value = json.loads(raw, parse_float=parse_float)
        # Python reads NaN and 1e999, which are not JSON and could not be sent back.
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
