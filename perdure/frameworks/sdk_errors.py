"""An error of a provider's SDK as ours. A framework may use any SDK, so they are known by their shape."""

import re

from perdure.infrastructure.providers.errors import ADVICE, rejected, unavailable
from perdure.kernel.core.errors import ModelError

_BROKEN_OFF = re.compile("Connection|Timeout|TransportError|IncompleteStream")


def model_error(error: Exception, model: str) -> ModelError:
    """Says whether another attempt may help, and when."""
    failure = _failure(error)
    failure.args = (f"{model} {failure}", *failure.args[1:])
    return failure


def _failure(error: Exception) -> ModelError:
    said = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    body = getattr(error, "body", None)
    if isinstance(status := getattr(error, "status_code", None), int):
        return rejected(body or said, status, getattr(getattr(error, "response", None), "headers", None))
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if "ContextOverflow" in names:
        return ModelError(f"failed: {said}. {ADVICE['context_overflow']}", "context_overflow")
    if _BROKEN_OFF.search(names) or getattr(error, "is_retryable", False):
        return unavailable(f"gave no whole reply: {said}", reached=not _never_connected(error))
    if body:  # an error in a stream
        return rejected(body)
    return ModelError(f"failed: {said}. {ADVICE['model_error']}")


def _never_connected(error: BaseException) -> bool:
    if type(error).__name__ in ("ConnectError", "ConnectTimeout"):
        return True
    return error.__cause__ is not None and _never_connected(error.__cause__)
