"""A run's metadata as tags: a digest of each entry, by which an index finds the run."""

import hashlib
import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from perdure.kernel.storage.codec import Codec

MAX_TAGS = 100
"""Each tag is a row, which the run's start must write. Later entries are stored, and are not searched."""

_TAG_BYTES = 16
"""At 128 bits, two entries never share a digest by chance."""


def tags_of(metadata: Mapping[str, Any], codec: Codec) -> tuple[str, ...]:
    if not metadata:
        return ()
    # As it is stored, so that a run has the same tags as the children that inherit its metadata.
    _, stored = codec.round_trip(dict(islice(metadata.items(), MAX_TAGS)), "The metadata")
    return tuple(_tag(key, value) for key, value in codec.plain(stored).items())


def _tag(key: str, value: Any) -> str:
    """A value counts as its text, since a command line or a URL cannot tell 7 from "7"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(json.dumps([key, text]).encode()).digest()[:_TAG_BYTES].hex()
