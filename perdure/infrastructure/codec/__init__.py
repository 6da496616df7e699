"""JSON that gives back what went in.

What JSON lacks is written as an object with one key from a closed list, such as `{"$bytes": "AA=="}`.
An object is written with the name of its class, but reading never imports or runs anything.
"""

import hashlib
from typing import Any

from pydantic_core import to_json

from perdure.infrastructure.codec.packing import Mode, canonical, dumps, packed
from perdure.infrastructure.codec.showing import plain
from perdure.infrastructure.codec.unpacking import loads, unpacked
from perdure.infrastructure.storage import sealing
from perdure.kernel.core.errors import Unstorable


class JsonCodec:
    """The kernel's `Codec`. A value that takes more than `max_bytes` is `Unstorable`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def encode(self, value: Any, what: str = "The value") -> bytes:
        return self._written(packed(value, what, Mode.EVENT), what)

    def round_trip(self, value: Any, what: str = "The value") -> tuple[bytes, Any]:
        return self._round_trip(value, what, Mode.EVENT)

    def stored(self, value: Any, what: str = "The value") -> Any:
        return self._round_trip(value, what, Mode.WHOLE)[1]

    def flatten(self, value: Any, what: str = "The value") -> Any:
        return self._round_trip(value, what, Mode.FLAT)[1]

    def _round_trip(self, value: Any, what: str, mode: Mode) -> tuple[bytes, Any]:
        tree = packed(value, what, mode)
        data = self._written(tree, what)
        # Without a tag the tree is already what decoding would give, and the walk can be skipped.
        return data, unpacked(tree) if b'"$' in data else tree

    def _written(self, tree: Any, what: str) -> bytes:
        data = written(tree)
        if len(data) > self._max_bytes:
            raise Unstorable(
                f"{what} takes {len(data):,} bytes, and the limit is {self._max_bytes:,}. "
                "Store it elsewhere and pass a reference, or raise the setting max_value_bytes."
            )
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
