"""A request's body as bytes, without encoding the whole thread again at each step.

A request repeats the one before it and adds to the end. So the thread is encoded in *exchanges*, each a reply
with what follows it up to the next reply, and all but the last two are kept as bytes. Those two can still
change: a message may be merged into the last, and a cache breakpoint goes into the one before.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.kernel.core.content import ChatMessage

Item = dict[str, Any]
Render = Callable[[Sequence[ChatMessage]], Iterable[Item]]
"""Gives whole exchanges in a provider's format, in the same way wherever in the thread they are."""

_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(slots=True)
class WireThread:
    """A JSON array: `opening`, then the items in `settled`, then `recent`."""

    opening: Sequence[Item]
    settled: bytearray
    """Each item is followed by a comma."""
    recent: list[Item]


class BodyEncoder:
    """Keeps the bytes of a thread's settled exchanges, and of the request's other fields."""

    def __init__(self) -> None:
        self._fields: dict[str, Any] | None = None
        self._encoded_fields = b""
        self._settled = bytearray()
        self._messages = 0
        """How many messages those bytes hold."""
        self._variant: object = None

    def thread(
        self,
        messages: Sequence[ChatMessage],
        render: Render,
        *,
        variant: object = None,
        opening: Sequence[Item] = (),
    ) -> WireThread:
        """`variant` is whatever else decides how a message is rendered. If it changes, all are anew."""
        if variant != self._variant:
            self._settled = bytearray()
            self._messages = 0
            self._variant = variant
        replies = [at for at in range(self._messages, len(messages)) if messages[at].role == "assistant"]
        if len(replies) >= 2:
            self._settled += _listed(render(messages[self._messages : replies[-2]]))
            self._messages = replies[-2]
        return WireThread(opening, self._settled, list(render(messages[self._messages :])))

    def encode(self, body: Mapping[str, Any]) -> bytes:
        """The body as JSON, with any thread last. Raises `TypeError` or `ValueError` for what is not JSON."""
        threads = {name: value for name, value in body.items() if isinstance(value, WireThread)}
        fields = {name: value for name, value in body.items() if name not in threads}
        if fields != self._fields:
            self._encoded_fields = _dumps(fields).removesuffix("}").encode()
            self._fields = fields
        parts: list[bytes | bytearray] = [self._encoded_fields]
        for name, thread in threads.items():
            items = [
                part for part in (_listed(thread.opening), thread.settled, _listed(thread.recent)) if part
            ]
            parts += (f',"{name}":['.encode(), *items[:-1], *(part[:-1] for part in items[-1:]), b"]")
        return b"".join([*parts, b"}"])


def _listed(items: Iterable[Item]) -> bytes:
    """The items as JSON, each followed by a comma."""
    inside = _dumps(list(items))[1:-1]
    return f"{inside},".encode() if inside else b""
