"""Inputs and results as the blocks that a model is shown."""

import json
from typing import Any

from perdure.kernel.core.content import File, Image, Text
from perdure.kernel.storage.codec import Codec, visible

Part = Text | Image | File


def is_content(value: Any) -> bool:
    """Whether this is a string, a block, or a sequence of those."""
    parts = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(part, str | Part) for part in parts)


def input_parts(value: Any, codec: Codec) -> tuple[Part, ...]:
    value = visible(value)
    if value is None:
        return (Text(""),)
    if not is_content(value):
        return (Text(json.dumps(codec.plain(value), ensure_ascii=False)),)
    parts = value if isinstance(value, list | tuple) else [value]
    return tuple(Text(part) if isinstance(part, str) else part for part in parts)


def result_parts(value: Any, codec: Codec) -> tuple[Part, ...]:
    """A string is shown as it is, and so are blocks. Anything else is shown as JSON."""
    value = visible(value)
    if isinstance(value, str):
        return (Text(value),)
    parts = value if isinstance(value, list | tuple) else [value]
    if is_content(value) and any(isinstance(part, Part) for part in parts):
        return input_parts(value, codec)
    return (Text(json.dumps(codec.plain(value), ensure_ascii=False)),)
