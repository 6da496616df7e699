"""The option `oauth`, and the SDK's objects that put a token on each request."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, SecretStr, ValidationError

from perdure.capabilities.mcp.token_store import TokenStore
from perdure.kernel.core.errors import ConfigError

REDIRECT_URI = "http://127.0.0.1:47615/{issuer_hash}/callback"
"""Every authorization server takes a loopback address. See `sign_in.py` for how it gets back to us."""

Grant = Callable[[Any], Awaitable[Mapping[str, str]]]


class OAuth(BaseModel):
    """The keys of `MCP(oauth=)`, which the manual explains."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    grant: Literal["authorization_code", "client_credentials"] | Grant = "authorization_code"
    issuer: str | None = None
    client_id: str | None = None
    client_secret: SecretStr | None = None
    private_key: SecretStr | None = None
    algorithm: str = "RS256"
    scopes: list[str] | None = None
    resource: str | None = None
    redirect_uri: str = REDIRECT_URI
    client_metadata_url: str | None = None
    tools_from: Literal["owner", "anyone"] = "owner"
    in_groups: bool = False

    @property
    def signs_in(self) -> bool:
        """Whether each caller has tokens of their own."""
        return self.grant == "authorization_code"

    def auth(self, url: str, store: TokenStore | None = None) -> Any:
        """Without a store, tokens stay in memory. The service can get new ones at any time."""
        from mcp.client import oauth

        try:
            app = oauth.OAuthApp(
                "Perdure",
                store=store or oauth.InMemoryOAuthStore(),
                client_metadata_url=self.client_metadata_url,
                server_settings={url: self._settings()},
            )
        except ValueError as error:
            raise ConfigError(f"MCP(oauth=) cannot work: {error}") from None
        return app.auth(url, user_id="caller")  # a store holds only one caller's

    def _settings(self) -> Any:
        from mcp.client import oauth

        grant = oauth.client_credentials if self.grant == "client_credentials" else self.grant
        return oauth.ServerSettings(
            client=self._client(),
            issuer=self.issuer,
            resource=self.resource,
            grant=grant if callable(grant) else None,
            scopes=self.scopes if self.signs_in else self.scopes or [],
            redirect_uri=self.redirect_uri,
            allow_fixed_redirect_uri="{issuer_hash}" not in self.redirect_uri,
        )

    def _client(self) -> Any:
        from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
        from mcp.client.oauth import RegisteredClient

        if not (self.client_id and self.issuer):
            return None
        signer = None
        if self.private_key:
            signer = SignedJWTParameters(
                issuer=self.client_id,
                subject=self.client_id,
                signing_key=self.private_key.get_secret_value(),
                signing_algorithm=self.algorithm,
            ).create_assertion_provider()
        return RegisteredClient(
            issuer=self.issuer,
            client_id=self.client_id,
            client_secret=self.client_secret.get_secret_value() if self.client_secret else None,
            assertion_provider=signer,
        )


def checked_oauth(given: Any, url: str, headers: Mapping[str, str]) -> OAuth | None:
    if given is None or given is False:
        return None
    if not url or "authorization" in map(str.lower, headers):
        raise ConfigError("MCP takes oauth= with url=, and without an Authorization header.")
    try:
        oauth = OAuth.model_validate({} if given is True else given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = f" in {error['loc'][0]}" if error["loc"] else ""
        keys = ", ".join(OAuth.model_fields)
        raise ConfigError(
            f"MCP(oauth=) is wrong{key}: {error['msg']}. Give True, or a dict of: {keys}."
        ) from None
    has_credential = bool(oauth.client_secret or oauth.private_key)
    if oauth.client_secret and oauth.private_key:
        raise ConfigError("MCP(oauth=) takes either a client_secret or a private_key.")
    if oauth.grant == "client_credentials" and not has_credential:
        raise ConfigError("The grant client_credentials needs a client_secret or a private_key in oauth=.")
    if (has_credential or oauth.client_id) and not (oauth.client_id and oauth.issuer):
        raise ConfigError(
            "MCP(oauth=) needs both the client_id and the issuer, which is the URL of the authorization "
            "server that gave you that id. The client's credentials are sent nowhere else."
        )
    return oauth
