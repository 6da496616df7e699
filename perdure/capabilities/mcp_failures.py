"""What an MCP server's failure says about a call: refused, to be corrected, or of unknown outcome."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from perdure.kernel.core.errors import InvalidInput, NotExecuted, OutcomeUnknown, PerdureError

_REFUSALS = {401: "Check its credentials.", 403: "Check its permissions.", 429: "Try again later."}
_REQUEST_TIMEOUT = 408
_CONFLICT = 409

# A proxy reports its own timeout as -32001 and a closed connection as -32000, while the tool goes on.
# The SDK gives -32700 for a reply that it cannot read.
_LOST_CODES = (-32001, -32000, -32700)
_LOST_BY_THE_SDK = ("Unexpected content type", "server answered a request with 202", "SSE stream failed")
_LOST_WORDS = re.compile(
    r"time[d ]?[ -]?out|deadline.exceeded|ECONNRESET|ECONNABORTED|\bEPIPE|broken.?pipe|socket hang up"
    r"|connection.{0,20}(closed|reset|lost|abort|error|terminated|dropped|broken)"
    r"|(lost|closed|dropped|broken).{0,20}connection|disconnected|network.?error|fetch failed"
    r"|bad gateway|service unavailable|(HTTP|status)\D{0,10}(408|5\d\d)\b",
    re.IGNORECASE,
)

_listener: ContextVar[tuple[str | None, list[int]] | None] = ContextVar("mcp_statuses", default=None)


@contextmanager
def http_statuses(method: str | None = None) -> Iterator[list[int]]:
    """Collect the HTTP statuses of this task's requests, or of those with one MCP method.

    The SDK's errors leave the status out, but it sends each request in its caller's context.
    """
    statuses: list[int] = []
    token = _listener.set((method, statuses))
    try:
        yield statuses
    finally:
        _listener.reset(token)


async def note_status(response: Any) -> None:
    """The HTTP client's response hook."""
    if (listener := _listener.get()) and response.request.method == "POST" and not response.is_redirect:
        method, statuses = listener
        if method is None or json.loads(await response.request.aread()).get("method") == method:
            statuses.append(response.status_code)


def with_status(why: str, statuses: list[int]) -> str:
    return f"HTTP {statuses[-1]}, {why}" if statuses and statuses[-1] >= 400 else why


def call_failure(server: str, error: Exception, statuses: list[int], why: str) -> PerdureError:
    """The error for a call that got no result. `why` is the text of `error` without secrets."""
    from mcp.shared.exceptions import MCPError

    status = statuses[-1] if statuses else 0
    why = with_status(why, statuses)
    # After an earlier request of the call was accepted, a refusal no longer shows that nothing happened.
    if statuses and all(each in _REFUSALS for each in statuses):
        return NotExecuted(f"{server} refused the call ({why}). {_REFUSALS[status]}")
    if (
        status >= 500
        or status in (_REQUEST_TIMEOUT, *_REFUSALS)
        or type(error) is not MCPError
        or error.code in _LOST_CODES
        or error.message.startswith(_LOST_BY_THE_SDK)
    ):
        return OutcomeUnknown(f"{server} was lost during the call: {why}")
    return PerdureError(why) if status == _CONFLICT else reported_failure(why)


def reported_failure(text: str) -> PerdureError:
    """The error for a failure that the server put in words. `InvalidInput` lets a model correct its call."""
    return OutcomeUnknown(text) if _LOST_WORDS.search(text) else InvalidInput(text)
