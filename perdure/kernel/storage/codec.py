"""How values become bytes."""

from typing import Any, Protocol


class Codec(Protocol):
    def encode(self, value: Any, what: str = "The value") -> bytes:
        """Data only. Raises `Unstorable`, naming `what`, for a value that would come back altered."""

    def decode(self, data: bytes) -> Any:
        """What was encoded, with models and dataclasses as dicts. It never imports or runs anything."""

    def round_trip(self, value: Any, what: str = "The value") -> tuple[bytes, Any]:
        """What `encode` gives, and what `decode` makes of that."""

    def digest(self, value: Any) -> str:
        """A SHA-256 that ignores the order of keys, and the fields that are at their default."""

    def plain(self, value: Any) -> Any:
        """The value as strict JSON data, for people and models to read. Secrets are masked."""
