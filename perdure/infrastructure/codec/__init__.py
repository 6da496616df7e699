"""JSON that gives back what went in.

What JSON lacks is written as an object with one key from a closed list, such as `{"$bytes": "AA=="}`.
An object is written with the name of its class, but reading never imports or runs anything.
"""

import hashlib
from typing import Any

from pydantic_core import to_json

from perdure.infrastructure.codec.measuring import check_size, too_large
from perdure.infrastructure.codec.packing import Mode, canonical, dumps, packed
from perdure.infrastructure.codec.showing import plain
from perdure.infrastructure.codec.small_values import ROOM, NotSmall, packed_small
from perdure.infrastructure.codec.unpacking import loads, unpacked
from perdure.infrastructure.storage import sealing

_EVENT = Mode.EVENT
_WHOLE = Mode.WHOLE


class JsonCodec:
    """The kernel's `Codec`. A value that takes more than `max_bytes` is `Unstorable`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def encode(self, value: Any, what: str = "The value") -> bytes:
        return self._written(self._packed(value, what, _EVENT), what)

    def round_trip(self, value: Any, what: str = "The value") -> tuple[bytes, Any]:
        return self._round_trip(value, what, _EVENT)

    def stored(self, value: Any, what: str = "The value") -> Any:
        return self._round_trip(value, what, Mode.WHOLE)[1]

    def flatten(self, value: Any, what: str = "The value") -> Any:
        return self._round_trip(value, what, Mode.FLAT)[1]

    def _round_trip(self, value: Any, what: str, mode: Mode) -> tuple[bytes, Any]:
        tree = self._packed(value, what, mode)
        data = self._written(tree, what)
        # Without a tag the tree is already what decoding would give, and the walk can be skipped.
        return data, unpacked(tree) if b'"$' in data else tree

    def _packed(self, value: Any, what: str, mode: Mode) -> Any:
        try:
            return packed_small(value, ROOM, mode is _WHOLE)
        except NotSmall:
            pass
        check_size(value, what, mode, self._max_bytes)
        return packed(value, what, mode)

    def _written(self, tree: Any, what: str) -> bytes:
        data = written(tree)
        if len(data) > self._max_bytes:
            raise too_large(what, f"{len(data):,}", self._max_bytes)
        return data

    def decode(self, data: bytes) -> Any:
        try:
            return loads(data.decode("utf-8", "surrogatepass"))
        except ValueError:
            if sealing.looks_sealed(data):  # this process connected before the database was sealed
                raise sealing.refusal() from None
            raise

    def digest(self, value: Any) -> str:
        return _digest(value, Mode.DIGEST)

    def flat_digest(self, value: Any) -> str:
        return _digest(value, Mode.FLAT_DIGEST)

    def plain(self, value: Any) -> Any:
        return plain(value)


def _digest(value: Any, mode: Mode) -> str:
    text = canonical(packed(value, "The value", mode))
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def written(data: Any) -> bytes:
    """Plain data as JSON."""
    try:
        return to_json(data)
    except ValueError:  # the same JSON, more slowly, for lone surrogates and the deepest values
        # Escaping surrogates instead would merge a lone pair into one character.
        return dumps(data).encode("utf-8", "surrogatepass")
