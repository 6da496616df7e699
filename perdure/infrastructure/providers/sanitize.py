"""Text and names in forms that every provider accepts.

A thread is sent whole on every turn, so one value that a provider refuses would end the thread for good.
"""

import base64
import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from perdure.kernel.core.content import File, Image, Text

Content: TypeAlias = Text | Image | File

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
ARGUMENT_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
"""Anthropic's rule. Gateways lead to its models under any name and in any format, so it holds for all."""


def text(value: str) -> str:
    """The text with U+FFFD for each NUL and lone surrogate."""
    if not value.isascii():
        value = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value.replace("\0", "\ufffd")


def data(value: Any) -> Any:
    """The value as strict JSON data, with a string for whatever JSON cannot hold."""
    if isinstance(value, Mapping):
        return {text(str(key)): data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [data(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return text(str(value))


def name(value: str) -> str:
    """A name that matches `NAME`.

    One that must be changed gets a digest, which keeps it apart from others.
    """
    if NAME.fullmatch(value):
        return value
    digest = hashlib.sha256(text(value).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', value)[:55]}_{digest}"  # 64 characters in all


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """The JSON value, with each key that is in `names` replaced, at any depth."""
    if not names:
        return value
    if isinstance(value, Mapping):
        return {names.get(key, key): renamed(item, names) for key, item in value.items()}
    return [renamed(item, names) for item in value] if isinstance(value, list) else value


def content(blocks: Iterable[object], if_empty: str) -> tuple[Content, ...]:
    """At least one block, and no blank text. Images and files are left to `attachments.py`."""
    parts = [
        Text(text(block.text)) if isinstance(block, Text) else block
        for block in blocks
        if isinstance(block, Image | File) or (isinstance(block, Text) and block.text.strip())
    ]
    return tuple(parts) or (Text(if_empty),)


def encoded(block: Image | File) -> str:
    return base64.b64encode(block.data).decode()


def data_url(block: Image | File) -> str:
    return f"data:{block.media_type};base64,{encoded(block)}"
