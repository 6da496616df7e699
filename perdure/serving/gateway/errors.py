"""Errors as callers on a network get them."""

import logging
import traceback
from typing import Any

from perdure.agents.redaction import redacted
from perdure.kernel.core import errors
from perdure.kernel.core.errors import PerdureError

logger = logging.getLogger("perdure")


class Unauthenticated(PerdureError):
    """The token is missing, wrong, expired or revoked."""


class NotFound(PerdureError, LookupError):
    """There is no such method, route or agent."""


class TooLarge(PerdureError):
    """The message is over the limit on size."""


class TooSlow(PerdureError):
    """The message did not arrive in time."""


CODES: dict[type[Exception], tuple[int, str]] = {
    Unauthenticated: (401, "unauthenticated"),
    errors.NotAllowed: (403, "not_allowed"),
    NotFound: (404, "not_found"),
    errors.RunNotFound: (404, "not_found"),
    errors.RequestNotFound: (404, "not_found"),
    TooSlow: (408, "too_slow"),
    errors.Conflict: (409, "conflict"),
    errors.ThreadBusy: (409, "thread_busy"),
    errors.RunEnded: (409, "run_ended"),
    errors.AlreadySettled: (409, "already_settled"),
    TooLarge: (413, "too_large"),
    errors.InvalidInput: (422, "invalid_input"),
    errors.ConfigError: (422, "invalid_input"),
    errors.Refused: (429, "refused"),
    errors.Unavailable: (503, "unavailable"),
}


def described(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status, and `code`, `message` and perhaps `retry_after`. An unforeseen error is logged."""
    status, code = next((CODES[kind] for kind in type(error).__mro__ if kind in CODES), (500, "internal"))
    problem: dict[str, Any] = {"code": code, "message": redacted(error)}
    if isinstance(error, errors.Refused):
        problem["retry_after"] = error.retry_after
    elif status == 503:  # its own text may name the database's host
        problem |= {"message": "This server cannot do that just now. Try again.", "retry_after": 1}
    elif status == 500:  # its text may quote the request, token and all
        where = "".join(traceback.format_tb(error.__traceback__))
        logger.error("A request failed with %s.\n%s", type(error).__name__, where)
        problem["message"] = "The server failed. Its log says where."
    return status, problem
