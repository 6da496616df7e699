"""Text, names and attachments in forms that every provider accepts.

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
PDF = "application/pdf"
IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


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


def content(blocks: Iterable[object], if_empty: str) -> tuple[Content, ...]:
    """At least one block, each of them text that is not blank, a common kind of image or a PDF."""
    parts = [
        Text(text(block.text)) if isinstance(block, Text) else _attachment(block)
        for block in blocks
        if isinstance(block, Image | File) or (isinstance(block, Text) and block.text.strip())
    ]
    return tuple(parts) or (Text(if_empty),)


def _attachment(block: Image | File) -> Content:
    kind = text(block.media_type).partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
    title = text(block.name) if isinstance(block, File) else ""
    if block.data and kind in IMAGE_TYPES:
        return Image(block.data, kind)
    if block.data and kind == PDF:
        return File(block.data, PDF, title or "document.pdf")
    label = f"File {title} ({kind})" if title else f"File ({kind})"
    decoded = block.data.decode(errors="replace")
    if kind.startswith("text/") or not ("\0" in decoded or "\ufffd" in decoded):
        return Text(f"[{label}]\n{text(decoded)}")
    return Text(f"[{label} of {len(block.data):,} bytes is left out: this type cannot be shown.]")


def encoded(block: Image | File) -> str:
    return base64.b64encode(block.data).decode()


def data_url(block: Image | File) -> str:
    return f"data:{block.media_type};base64,{encoded(block)}"
