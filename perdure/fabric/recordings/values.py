"""Users' values on their way into a recording, and back out.

An object is recorded as its view, so that no excluded or private field leaves the database. The annotation
of the code that receives it makes it an object again.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import SecretBytes, SecretStr

from perdure.kernel.core.content import File, Text
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.secrets import MASK, is_secret_field
from perdure.kernel.storage.codec import ObjectCodec, StoredObject

MAX_BYTES = 64 * 2**20
"""The most that the values of one recording may take, as it is held in memory and sent whole."""

LONG_NUMBER = 10**6
"""A number from here up may be a card's or a phone's, so `redact` sees its digits."""


class Packer:
    """Turns decoded values into JSON data, with every text passed through `redact`."""

    def __init__(self, codec: ObjectCodec, redact: Callable[[str], str], limit: float = MAX_BYTES) -> None:
        self._codec = codec
        self._redact = redact
        self._room = limit
        self._texts: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._names_given: set[str] = set()

    def keep(self, data: Any) -> None:
        """Leave the texts in this data as they are, as they have been redacted once."""
        self._texts.update((text, text) for text in _texts_in(data))

    def text(self, text: str) -> str:
        if text not in self._texts:
            self._texts[text] = self._redact(text)
        return self._texts[text]

    def name(self, name: str) -> str:
        """A redacted id or key. Two that `redact` makes equal stay apart."""
        if name not in self._names:
            redacted = given = self.text(name)
            if given in self._names_given:
                given = f"{redacted}#{len(self._names)}"
            self._names[name] = given
            self._names_given.add(given)
        return self._names[name]

    def value(self, stored: Any, *, generated: bool = True) -> Any:
        """Without `generated`, objects lose the fields that a default factory filled, as no two agree."""
        encoded = self._codec.encode([self._cleaned(stored, generated)])
        self._room -= len(encoded)
        if self._room < 0:
            raise InvalidInput(f"The run's values are over {MAX_BYTES // 2**20} MB. Record a smaller run.")
        return json.loads(encoded)[0]

    def arguments(self, stored: Mapping[str, Any], *, generated: bool = False) -> dict[str, Any]:
        return {
            self.text(name): self.value(_hidden(name, each), generated=generated)
            for name, each in stored.items()
        }

    def _cleaned(self, value: Any, generated: bool) -> Any:
        match value:
            case StoredObject(view=dict(view)) if not generated:
                return self._cleaned(_without_generated(view, value), generated)
            case StoredObject():
                return self._cleaned(value.view, generated)
            case str():
                return self.text(value)
            case int() if LONG_NUMBER <= abs(value) < 10**100:
                return value if (text := self.text(str(value))) == str(value) else text
            case SecretStr() | SecretBytes():
                return MASK
            case Text():
                return Text(self.text(value.text))
            case File():
                return replace(value, name=self.text(value.name))
            case dict():
                return {
                    self._key(key, generated): self._cleaned(_hidden(key, each), generated)
                    for key, each in value.items()
                }
            case list() | tuple() | set() | frozenset():
                return type(value)(self._cleaned(each, generated) for each in value)
        return value

    def _key(self, key: Any, generated: bool) -> Any:
        return self.name(key) if isinstance(key, str) else self._cleaned(key, generated)


def _without_generated(view: Any, stored: Any) -> Any:
    """A view has no objects in it, so the state beside it must say which fields were generated."""
    if isinstance(stored, StoredObject):
        if isinstance(view, dict):
            view = {name: each for name, each in view.items() if name not in stored.generated}
        return _without_generated(view, stored.state)
    if isinstance(view, dict) and isinstance(stored, dict):
        return {name: _without_generated(each, stored.get(name)) for name, each in view.items()}
    if isinstance(view, list) and isinstance(stored, list) and len(view) == len(stored):
        return list(map(_without_generated, view, stored))
    return view


def _hidden(name: Any, value: Any) -> Any:
    return MASK if isinstance(name, str) and isinstance(value, str) and is_secret_field(name) else value


def _texts_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for each in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _texts_in(each)


def unpacked(data: Any, codec: ObjectCodec) -> Any:
    """A recorded value as the log would hold it."""
    return codec.decode(json.dumps(data).encode())
