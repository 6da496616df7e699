"""What an MCP server's failure says about a call: refused, to be corrected, or of unknown outcome."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from perdure.capabilities.remotes import REFUSALS
from perdure.kernel.core.errors import InvalidInput, NotExecuted, OutcomeUnknown, PerdureError

_REQUEST_TIMEOUT = 408
_CONFLICT = 409
_UNANSWERED = 0
"""In place of a status, for a request that has been sent."""
_VISIT_NEEDED = -32042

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


class SignInNeeded(NotExecuted):
    """The server wants a token that only a person can get. `error` is the SDK's, with the challenge."""

    def __init__(self, message: str, error: Any) -> None:
        super().__init__(message)
        self.error = error


class VisitNeeded(NotExecuted):
    """The server refuses the call until a person has been to some pages. `pages` are its elicitations."""

    def __init__(self, message: str, pages: list[Any]) -> None:
        super().__init__(message)
        self.pages = pages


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


async def note_request(request: Any) -> None:
    """The HTTP client's request hook.

    The SDK sends a call again when it has renewed a refused token. If that request gets no answer, the first
    one's 401 must not pass for the outcome of the call.
    """
    if (statuses := await _statuses_for(request)) is not None:
        statuses.append(_UNANSWERED)


async def note_status(response: Any) -> None:
    """The HTTP client's response hook."""
    if statuses := await _statuses_for(response.request):
        statuses.pop()
        if not response.is_redirect:
            statuses.append(response.status_code)


async def _statuses_for(request: Any) -> list[int] | None:
    if not (listener := _listener.get()) or request.method != "POST":
        return None
    method, statuses = listener
    return statuses if method is None or json.loads(await request.aread()).get("method") == method else None


def with_status(why: str, statuses: list[int]) -> str:
    return f"HTTP {statuses[-1]}, {why}" if statuses and statuses[-1] >= 400 else why


def is_unauthorized(error: BaseException, statuses: list[int]) -> bool:
    """Whether the server wants credentials. The older transport reports its first GET in the error."""
    status = getattr(getattr(first_error(error), "response", None), "status_code", None)
    return not {status, *statuses[-1:]}.isdisjoint((401, 403))


def first_error(error: BaseException) -> BaseException:
    """The error without the groups that the SDK's tasks put round it."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def oauth_failure(server: str, error: BaseException, why: str) -> NotExecuted | None:
    """The error for a request that the SDK could get no token for, if that is what `error` says."""
    from mcp.client import oauth

    error = first_error(error)
    if isinstance(error, oauth.AuthorizationRequiredError):
        return SignInNeeded(f"{server} needs a sign-in ({why}).", error)
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return NotExecuted(
            f"{server} takes only registered clients. Register one at {error.issuer}, with the redirect URI "
            f"{error.redirect_uri}, and give its issuer and client_id in oauth=."
        )
    return NotExecuted(f"{server} got no token ({why}).") if isinstance(error, oauth.OAuthError) else None


def call_failure(server: str, error: Exception, statuses: list[int], why: str) -> PerdureError:
    """The error for a call that got no result. `why` is the text of `error` without secrets."""
    from mcp.shared.exceptions import MCPError

    status = statuses[-1] if statuses else 0
    why = with_status(why, statuses)
    # After an earlier request of the call was accepted, a refusal no longer shows that nothing happened.
    if all(each in REFUSALS for each in statuses):
        if failure := oauth_failure(server, error, why):
            return failure
        if statuses:
            return NotExecuted(f"{server} refused the call ({why}). {REFUSALS[status]}")
    if (
        status >= 500
        or status in (_REQUEST_TIMEOUT, *REFUSALS)
        or type(error) is not MCPError
        or error.code in _LOST_CODES
        or error.message.startswith(_LOST_BY_THE_SDK)
    ):
        return OutcomeUnknown(f"{server} was lost during the call: {why}")
    if error.code == _VISIT_NEEDED and isinstance(error.data, dict):
        pages = error.data.get("elicitations")
        if pages and isinstance(pages, list):
            return VisitNeeded(why, pages)
    return PerdureError(why) if status == _CONFLICT else reported_failure(why)


def reported_failure(text: str) -> PerdureError:
    """The error for a failure that the server put in words. `InvalidInput` lets a model correct its call."""
    return OutcomeUnknown(text) if _LOST_WORDS.search(text) else InvalidInput(text)
