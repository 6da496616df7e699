"""Server-sent events, from bytes to JSON.

The SDKs have decoders of their own. Theirs take each line through several generators and build a typed
object, which costs more than all the rest of a step.
"""

import json
from collections.abc import Iterator
from typing import Any

from perdure.infrastructure.providers.errors import rejected


class EventDecoder:
    """One response's events. `feed` raises `ModelError` for an error event, and `ValueError` for non-JSON."""

    def __init__(self) -> None:
        self.is_done = False
        self._unfinished: list[bytes] = []
        """The pieces of a line whose end has yet to come. An image can make that megabytes."""
        self._data: list[bytes] = []
        self._is_error = False

    def feed(self, chunk: bytes) -> Iterator[Any]:
        """The events that this chunk completes."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished = []
        if rest:
            self._unfinished.append(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line or line == b"\r":
                data = b"\n".join(self._data).strip().decode(errors="replace")
                self._data = []
                if data == "[DONE]":
                    self.is_done = True
                elif data:
                    yield self._parsed(data)
                self._is_error = False
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"

    def _parsed(self, data: str) -> Any:
        try:
            event = json.loads(data)
        except ValueError:
            if self._is_error:
                raise rejected(data) from None
            raise
        if self._is_error or event.get("error"):
            raise rejected(event)
        return event
