"""Values as the parts of A2A's messages and artifacts, and back. The server and the client share this.

Everything here is JSON as it is on the wire. The SDK holds that in protobuf, whose numbers are all floats and
whose text must be valid Unicode. So data that would not survive it travels as JSON in a text part.
"""

import base64
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from perdure.capabilities.remotes import attachment

Json = dict[str, Any]

JSON = "application/json"

DEDUPLICATES = "urn:perdure:a2a:deduplicates:1"
"""The extension by which a card promises that a message which is sent twice takes effect once."""
IN_REPLY_TO = "inReplyTo"
"""In a message's metadata: the id of the status message whose question it answers."""
FOR_OWNERS = "forOwners"
"""In a status message's metadata: the client is asked only because its token is an owner's."""

EXACT_BELOW = 2**53
"""From here on, a float cannot tell neighbouring integers apart."""
MAX_DEPTH = 24
"""Protobuf allows 100 levels. Each level of data takes up to three, and the task around it a few more."""


def text_part(text: str) -> Json:
    return {"text": _valid_unicode(text)}


def part_for(value: Any) -> Json:
    """The part for a text, or for JSON data."""
    if isinstance(value, str):
        return text_part(value)
    if value is not None and _survives(value, MAX_DEPTH):
        return {"data": value, "mediaType": JSON}
    return {"text": json.dumps(value), "mediaType": JSON}


def value_in(part: Mapping[str, Any], read: Callable[[str], Any] = json.loads) -> Any:
    """A part's text, data, image or file. A link is never fetched, and is given as text."""
    media_type = part.get("mediaType", "")
    if "data" in part:
        return _with_integers(part["data"])
    if "raw" in part:
        return attachment(base64.b64decode(part["raw"]), media_type, part.get("filename", ""))
    if "url" in part:
        return f"{part.get('filename') or 'A file'}: {part['url']}"
    text = part.get("text", "")
    if media_type == JSON:
        with suppress(ValueError, RecursionError):
            return read(text)
    return text


def has_inexact_number(part: Mapping[str, Any]) -> bool:
    """Whether a data part has a number so large that protobuf may have changed its last digits."""
    return any(isinstance(each, float) and abs(each) >= EXACT_BELOW for each in _leaves(part.get("data")))


def _leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _leaves(each)
    else:
        yield data


def _valid_unicode(text: str) -> str:
    """A model can produce half of a surrogate pair. It becomes the replacement character."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _survives(data: Any, depth: int) -> bool:
    if isinstance(data, dict | list):
        inside = [*data, *data.values()] if isinstance(data, dict) else data
        return depth > 0 and all(_survives(each, depth - 1) for each in inside)
    if isinstance(data, str):
        return data == _valid_unicode(data)
    return data is None or (abs(data) < EXACT_BELOW and not math.isnan(data))


def _with_integers(data: Any) -> Any:
    """The data with 5 in place of 5.0. Keys are sorted, as protobuf gives them in any order."""
    if isinstance(data, dict):
        return {key: _with_integers(data[key]) for key in sorted(data)}
    if isinstance(data, list):
        return [_with_integers(each) for each in data]
    is_whole = isinstance(data, float) and data.is_integer() and abs(data) < EXACT_BELOW
    return int(data) if is_whole else data
