"""From a connection to a session."""

from collections.abc import Awaitable, Callable
from urllib.parse import unquote

from starlette.requests import HTTPConnection

from perdure.agents.values import resolved
from perdure.kernel.core.errors import NotAllowed
from perdure.serving.gateway import Gateway, Identity, Session, Unauthenticated
from perdure.serving.gateway.tokens import Visitor

Authenticate = Callable[[HTTPConnection], Identity | Awaitable[Identity | None] | None]


class Login:
    """Identifies a connection: by the application's own function, or else by its bearer token."""

    def __init__(self, gateway: Gateway, authenticate: Authenticate | None) -> None:
        self.gateway = gateway
        self._authenticate = authenticate

    async def identify(self, connection: HTTPConnection) -> Identity:
        """Who calls, and in which tenant: their own, unless a header names another that they may enter."""
        identity = await self._own_identity(connection)
        tenant = unquote(connection.headers.get("perdure-tenant", ""))
        if tenant in ("", identity.tenant):
            return identity
        if not identity.all_tenants:
            raise NotAllowed(
                "You may act only in your own tenant. Leave out Perdure-Tenant, "
                "or use a token from `perdure token issue --all-tenants`."
            )
        return Visitor(tenant, identity.caller, token_id=identity.token_id)

    async def _own_identity(self, connection: HTTPConnection) -> Identity:
        if self._authenticate and (identity := await resolved(self._authenticate(connection))):
            if not isinstance(identity, Identity):
                raise TypeError("authenticate= must give an Identity or None.")
            return identity
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        return await self.gateway.authenticate(token.strip() if scheme.lower() == "bearer" else None)

    async def confirm(self, connection: HTTPConnection, identity: Identity) -> None:
        """Check that the application's login of a long-lived connection has not ended since."""
        if self._authenticate and await self.identify(connection) != identity:
            raise Unauthenticated("You have been signed out. Sign in again.")


async def session_for(connection: HTTPConnection) -> Session:
    """The session of whoever makes this request to the app. Raises `Unauthenticated`."""
    login: Login = connection.app.state.login
    return login.gateway.session(await login.identify(connection), "http")
