"""Turns each provider's errors into a `ModelError`, with a code, advice, and whether to retry."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from perdure.kernel.core.errors import ModelError

# An error inside a stream arrives under HTTP 200, so its name has to stand in for a status.
STATUS_OF_NAME = {
    "authentication_error": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "internal_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
}
QUOTA = re.compile(
    r"insufficient_quota|billing_(error|hard_limit|not_active)|spend_limit_reached"
    r"|credit balance is too low|specified (workspace )?API usage limits"
)
OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|input token count.*exceeds"
    r"|maximum (model|input) length|input tokens exceed|too many input tokens|too large to process"
    r"|max_tokens_per_request",
    re.IGNORECASE,
)
# A 429 for one request that is over the whole of a minute's allowance. No wait would mend that.
OVER_ALLOWANCE = re.compile(r"request too large", re.IGNORECASE)
# Local servers answer 500 to an attachment that their model cannot read, which is no outage.
UNREADABLE_ATTACHMENT = re.compile(
    r"\b(image|audio|pdf|vision|multimodal)\b.{0,40}(not supported|unsupported)"
    r"|(not support|unsupported|missing data required for|failed to (load|decode)|cannot identify)"
    r".{0,20}\b(images?|audio|pdfs?|vision|multimodal)\b(?! model)|image: unknown format",
    re.IGNORECASE,
)
BAD_KEY = re.compile(r"invalid_api_key|API key not valid|pass a valid API key")

ADVICE = {
    "quota_exhausted": "Add credit or raise the account's spending limit, then resume the run.",
    "rate_limited": "If this goes on, set limits.models or raise the account's rate limit.",
    "model_auth": "Check the API key and what it may use.",
    "context_overflow": "Shorten the input or the tools' results, or start a new thread.",
    "model_unavailable": "If this goes on, check the server and its base URL.",
    "model_error": "Check the model's name, its base URL and the agent's options.",
}
OVERLOADED = "The provider is busy. If this goes on, see its status page, or give the agent a fallback model."


def unavailable(what: str, *, reached: bool = True) -> ModelError:
    """A retryable error, for an attempt that broke off."""
    return ModelError(
        f"{what}. {ADVICE['model_unavailable']}", "model_unavailable", retryable=True, reached=reached
    )


def rejected(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> ModelError:
    """The error for an HTTP response or, under status 200, for an event in a stream."""
    error = _error_object(body)
    headers = headers or {}
    details = error.get("details")
    causes = (details.get("error_code") if isinstance(details, dict) else None, error.get("code"))
    names = [str(name) for name in (*causes, error.get("type")) if name not in (None, "", "error", status)]
    said = " ".join(_message(error).split()).rstrip(".")
    in_stream = status == 200
    meant = _status_of(names) if in_stream else status
    code = _code(meant, " ".join([*names, said]))
    advice = OVERLOADED if code == "model_unavailable" and meant in (503, 529) else ADVICE[code]
    retryable = code in ("rate_limited", "model_unavailable")
    if code != "quota_exhausted" and not in_stream:
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    label = ", ".join(dict.fromkeys(names if in_stream else [f"HTTP {status}", *names])) or "an error"
    return ModelError(
        f"answered with {label}{f': {said}' if said else ''}. {advice}",
        code,
        retryable=retryable,
        retry_after=_retry_after(headers, details) if retryable else None,
    )


def _error_object(body: object) -> Mapping[str, Any]:
    if isinstance(body, list) and body:
        return _error_object(body[0])
    if isinstance(body, dict):
        return _error_object(body["error"]) if body.get("error") else body
    return {"message": body}


def _message(error: Mapping[str, Any]) -> str:
    message = str(error.get("message") or error.get("Message") or error.get("detail") or "")
    # OpenRouter itself says only "Provider returned error".
    metadata = error.get("metadata")
    return f"{message}: {metadata['raw']}" if isinstance(metadata, dict) and metadata.get("raw") else message


def _status_of(names: list[str]) -> int:
    for name in names:
        if re.fullmatch(r"[45]\d\d", name):
            return int(name)
        if name in STATUS_OF_NAME:
            return STATUS_OF_NAME[name]
    # A server that objects to the request says why. One that gives no name has crashed.
    return 400 if names else 500


def _code(status: int, text: str) -> str:
    if status == 402 or QUOTA.search(text):
        return "quota_exhausted"
    if status == 429:
        return "context_overflow" if OVER_ALLOWANCE.search(text) else "rate_limited"
    if status in (401, 403) or BAD_KEY.search(text):
        return "model_auth"
    if status == 413 or OVERFLOW.search(text):
        return "context_overflow"
    if status == 500 and UNREADABLE_ATTACHMENT.search(text):
        return "model_error"
    if status in (408, 409) or (status >= 500 and status != 501):
        return "model_unavailable"
    return "model_error"


def _retry_after(headers: Mapping[str, str], details: Any) -> float | None:
    """The seconds that the server asks us to wait, in whichever way it says so, or None."""
    readings = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
        # Gemini puts it in the body.
        lambda: float([item["retryDelay"] for item in details if "retryDelay" in item].pop().rstrip("s")),
    )
    for read in readings:
        with suppress(LookupError, ValueError, TypeError, AttributeError, OverflowError):
            seconds: float = read()  # type: ignore[no-untyped-call]
            if math.isfinite(seconds):
                return max(seconds, 0.0)
    return None
