"""What the readers of documents share: their libraries, and the limit on what they give."""

import importlib
from typing import Any

from perdure.capabilities.reading import Unreadable

MAX_CHARACTERS = 20_000_000
"""Of a document's Markdown: as much as the most passages of one file can hold."""


def library(module: str, what: str = "an Office document", extra: str = "office") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unreadable(f"is {what} (install Perdure with its [{extra}] extra to read it)") from None


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise Unreadable(f"has over {MAX_CHARACTERS:,} characters (split it)")
