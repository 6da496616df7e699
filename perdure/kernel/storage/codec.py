"""How values become bytes, and what stands for an object once it has been decoded.

A run's values must come back exactly, on another machine and after a deploy. Pickle would do that by running
whatever the database holds. So a codec stores only data, and decoding never imports or calls anything: an
object comes back as a `StoredObject`, and only the annotation of the code that receives it can turn that into
an instance again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol


class Form(StrEnum):
    """What the `state` of a `StoredObject` holds."""

    FIELDS = "fields"
    """The fields of a model or dataclass, by name."""
    VALUE = "value"
    """An enum's value, or the contents of a subclass of a built-in type, such as a named tuple."""
    TEXT = "text"
    """The text of a path, URL or the like."""
    JSON = "json"
    """Data from a network, not yet validated, in which bytes are base64."""
    UNVALIDATED = "unvalidated"
    """A value as it was given, because what its validators make of it cannot be stored."""
    MISFIT = "misfit"
    """A result that did not fit its annotation, and stays data."""


@dataclass(frozen=True, repr=False)
class StoredObject:
    """An object as data. Only an annotation can turn it back into an object.

    `view` alone may be shown: the other attributes hold excluded and private fields too.
    """

    form: Form
    state: Any
    view: Any
    classes: tuple[str, ...] = ()
    """The `class_name` of the object's class, and then of that class's bases."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """A model's extra fields, or a deque's `maxlen`."""
    private: Mapping[str, Any] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    """The fields that are not among a model's `model_fields_set`."""
    defaulted: tuple[str, ...] = ()
    """The fields that are at their default. Digests leave them out."""
    generated: tuple[str, ...] = ()
    """The fields that a default factory has filled, as with a UUID. Digests leave them out too."""

    def __repr__(self) -> str:
        return repr(self.view)

    def __hash__(self) -> int:
        return hash(self.classes)


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


_HOLDERS = frozenset({dict, list, tuple, set, frozenset, StoredObject})


def visible(stored: Any) -> Any:
    """Decoded data with each object replaced by its view. The containers are new ones."""
    kind = type(stored)
    if kind not in _HOLDERS:
        return stored
    if kind is StoredObject:
        return visible(stored.view)
    if kind is dict:
        return {visible(key): visible(item) for key, item in stored.items()}
    return kind(map(visible, stored))


def holds_objects(stored: Any) -> bool:
    """Whether decoded data has a `StoredObject` anywhere in it."""
    kind = type(stored)
    if kind not in _HOLDERS:
        return False
    if kind is StoredObject:
        return True
    return any(map(holds_objects, stored.items() if kind is dict else stored))


class Codec(Protocol):
    """Turns the values that runs store into bytes, and back."""

    def encode(self, value: Any, what: str = "The value") -> bytes:
        """The value as bytes. Raises `Unstorable`, naming `what`, if it would come back altered."""

    def decode(self, data: bytes) -> Any:
        """What was encoded, with models and dataclasses as dicts. It never imports or runs anything."""

    def round_trip(self, value: Any, what: str = "The value") -> tuple[bytes, Any]:
        """What `encode` gives, and what `decode` makes of that."""

    def digest(self, value: Any) -> str:
        """A SHA-256 that ignores the order of keys, fields that defaults filled, and last zeros."""

    def plain(self, value: Any) -> Any:
        """The value as strict JSON data, for people and models to read. Secrets are masked."""


class ObjectCodec(Codec, Protocol):
    """A codec that also keeps users' objects whole. A `StoredObject` passes through `encode` and `decode`."""

    def stored(self, value: Any, what: str = "The value") -> Any:
        """A copy of the value with a `StoredObject` for each object. Raises `Unstorable`."""

    def flatten(self, value: Any, what: str = "The value") -> Any:
        """A copy of the value as format 1 stored it: objects are bare data. Raises `Unstorable`."""

    def flat_digest(self, value: Any) -> str:
        """The digest that format 1 gave the value."""
