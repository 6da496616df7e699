"""Warnings of what would otherwise be said again at every call."""

import logging
from functools import lru_cache


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logging.getLogger("perdure").warning("%s", message)
