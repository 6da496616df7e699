"""A streamed reply, read to its end."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from perdure.infrastructure.providers.pricing import Bill
from perdure.kernel.core.content import ContentBlock, Origin, ToolUse
from perdure.kernel.llm.client import StopReason

ENDED_EARLY = "ended its stream before the reply was whole"


@dataclass(frozen=True, slots=True)
class Reply:
    """`bill` is None if the server reported no usage.

    `hosted` has an entry for each call that the provider ran: how the `type` of that tool begins.
    """

    blocks: list[ContentBlock]
    stop: StopReason
    bill: Bill | None
    model: str
    hosted: Sequence[str] = ()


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
    """Some servers send arguments already parsed."""
    return arguments if isinstance(arguments, str) else "" if arguments is None else json.dumps(arguments)


def tool_use(name: object, given: object, *, whole: bool, origin: Origin) -> ToolUse:
    """Only a whole call gets arguments: a cut can fall where the text so far looks complete."""
    raw = as_text(given)
    # A call without arguments is streamed as no text at all.
    arguments = json_object(_said_once(raw.strip()) or "{}") if whole else None
    return ToolUse(str(name or ""), arguments, raw=raw if arguments is None else "", origin=origin)


def _said_once(raw: str) -> str:
    """A stream that repeats a call may add its whole arguments to those that it has sent."""
    with suppress(ValueError, RecursionError):
        first, end = json.JSONDecoder().raw_decode(raw)
        if json_object(raw[end:]) == first:
            return raw[:end]
    return raw


def without_repeated_calls(blocks: Iterable[ContentBlock]) -> Iterator[ContentBlock]:
    """Some gateways send a call again at the end of the stream, under the same id.

    An id alone does not show that, as some servers give every call the same one.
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


def json_object(raw: str) -> dict[str, Any] | None:
    try:
        value = json.loads(raw)
        # Python reads NaN and 1e999, which are not JSON and could not be sent back.
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
