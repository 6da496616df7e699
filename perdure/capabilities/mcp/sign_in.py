"""A person's sign-in, as a question between two rounds of a call.

The person opens a link, and is sent on to an address that holds a code. That address is their answer. Only
the run's caller and the owners can answer, so passing the link to somebody else gains its sender nothing.
The code is of no use without the verifier, which stays in the `TokenStore`.

The operator's address is also listened for (see `loopback.py`). Nobody else's is, as a redirect does not show
whose browser it comes from: a user could pass their link to the operator, and get the operator's account.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from perdure.capabilities.callers import is_operator
from perdure.capabilities.mcp import loopback
from perdure.capabilities.mcp.client import ServerClient
from perdure.capabilities.mcp.connection import Connection
from perdure.capabilities.mcp.failures import SignInNeeded, oauth_failure
from perdure.capabilities.mcp.oauth import REDIRECT_URI
from perdure.kernel.core.errors import NotExecuted
from perdure.kernel.tools.pending import Ask, Pending, Resumed
from perdure.kernel.tools.tool import ToolContext

T = TypeVar("T")

MAX_SIGN_INS = 3
"""In a row, for one call. A server that still refuses will not be satisfied by a fourth."""

_SESSION = "request"
"""The SDK ties a sign-in to a browser's session. Here the request's addressee does that."""


async def signed_in(
    client: ServerClient,
    connection: Connection,
    ctx: ToolContext[Any],
    act: Callable[[dict[str, Any]], Awaitable[T]],
) -> T:
    """Call `act` with the state that the last round left. Raises `Pending` if it needs a sign-in first."""
    state = dict(ctx.resumed.state) if ctx.resumed else {}
    made = state.pop("sign_ins", None)
    problem = ""
    listens = is_operator(ctx) and client.oauth is not None and client.oauth.redirect_uri == REDIRECT_URI
    if ctx.resumed and made is not None:
        if listens:
            client.stop_listener()
        problem = await _finish(connection, ctx.resumed)
        made += not problem
    try:
        return await act(state)
    except SignInNeeded as needed:
        if made == MAX_SIGN_INS:
            raise NotExecuted(f"{connection.label} still refuses after {made} sign-ins. {needed}") from None
        link = await _link(connection, needed.error)
    prompt = (
        f"{problem}Sign in to {connection.label}: {link.url}\n"
        "You are then sent to another page. If that does not load, answer with its whole address. "
        "To refuse, answer no."
    )
    when_moot = partial(_listen, client, connection, link.state) if listens else None
    ask = Ask(prompt, {"type": "string"}, when_moot=when_moot)
    # A call that was under way stays so, whatever this says.
    raise Pending(f"a sign-in to {connection.label}", {**state, "sign_ins": made or 0}, False, ask)


async def _link(connection: Connection, required: Any) -> Any:
    try:
        return await required.start_authorization(session_id=_SESSION)
    except Exception as error:
        why = connection.server.explain(error)
        failure = oauth_failure(connection.label, error, why)
        raise failure or NotExecuted(f"The sign-in to {connection.label} cannot begin ({why}).") from None


def _listen(client: ServerClient, connection: Connection, state: str, withdraw: Callable[[], None]) -> None:
    from mcp.client.oauth import OAuthError

    async def finish(address: str) -> bool:
        try:
            await connection.server.auth.finish_authorization(address, session_id=_SESSION)
        except OAuthError:
            return False
        withdraw()
        return True

    client.start_listener(loopback.listen(REDIRECT_URI, state, finish))


async def _finish(connection: Connection, resumed: Resumed) -> str:
    """Exchange the answer for tokens. Gives what went wrong, if the person should try again."""
    from mcp.client.oauth import OAuthError

    if not resumed.answered:
        return ""  # the listener has withdrawn the question, as it has got the tokens
    address = str(resumed.answer).strip()
    if address.lower() != "no":
        try:
            await connection.server.auth.finish_authorization(address, session_id=_SESSION)
        except OAuthError as error:
            if error.reason != "access_denied":
                return f"That did not work: {connection.server.masked(str(error))}.\n"
        else:
            return ""
    raise NotExecuted(f"The person did not sign in to {connection.label}.")
