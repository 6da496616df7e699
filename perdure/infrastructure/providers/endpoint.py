"""Where a model is served, and the secrets that it takes to get in."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import SecretStr

from perdure.infrastructure.config.env_file import Environment
from perdure.infrastructure.providers.credentials import HEADER_VALUE, ApiKey, Credentials, FunctionKey
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.core.secrets import SHORTEST, is_secret_name, without_values

CLIENT_SECRETS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
"""Where the SDKs' clients keep what they were given."""


@dataclass(frozen=True, slots=True)
class Variables:
    """The environment variables of a provider. One that has a `default_url` always needs a key."""

    url: str
    keys: tuple[str, ...]
    default_url: str | None = None
    key_header: str = "Authorization"
    """Where a fixed key goes. One that a function gives is always a bearer token."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A model's server. `url` and `host` are safe to show, and `headers` carry the credentials."""

    url: str
    host: str
    headers: Mapping[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    credentials: Credentials | None = field(default=None, repr=False)
    """They add to `headers` at each request."""

    def hide_secrets(self, text: str) -> str:
        return without_values(text, self.secrets)

    @property
    def key_digest(self) -> str:
        identity = self.credentials.identity if self.credentials else self.headers.get("Authorization")
        return hashlib.sha256(repr((identity, self.secrets)).encode()).hexdigest()[:16]


def find_endpoint(
    model: str,
    variables: Variables,
    base_url: str | None,
    api_key: ApiKey | None,
    headers: Mapping[str, str],
    without_key: Callable[[], Credentials | None],
) -> Endpoint:
    """The endpoint from the arguments, then the environment, then `.env`. No error of this quotes a value."""
    environment = Environment()
    url = _checked_url(model, variables, base_url or environment.get(variables.url) or variables.default_url)
    if api_key is None:
        api_key = next(filter(None, map(environment.get, variables.keys)), "")
    if isinstance(api_key, SecretStr):
        api_key = api_key.get_secret_value()
    if not (isinstance(api_key, str) or callable(api_key)):
        raise ConfigError(f"The api_key of the model {model} is neither text nor a function that gives it.")
    key = api_key.strip() if isinstance(api_key, str) else ""
    # A server quotes a header's token without the scheme before it.
    tokens = (value.rpartition(" ")[2] for value in headers.values())
    secrets = [value for value in (key, *tokens) if len(value) >= SHORTEST]
    scheme = "Bearer " if variables.key_header == "Authorization" else ""
    sent = {variables.key_header: scheme + key} if key else {}
    if url.username or url.password:
        # The HTTP client logs every URL, so the password moves to the header that it stands for.
        user = unquote(url.username or "")
        password = unquote(url.password or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        sent = {"Authorization": f"Basic {token}"}
        secrets += filter(None, (token, password or user, url.password))
    sent |= {name.title(): value for name, value in headers.items()}
    has_key = "Authorization" in sent or variables.key_header in sent
    credentials = FunctionKey(api_key) if callable(api_key) else None if has_key else without_key()
    if variables.default_url and not (has_key or credentials):
        raise ConfigError(
            f"The model {model} has no API key. Set {variables.keys[0]} in .env or the environment, "
            "or pass api_key=."
        )
    if not all(HEADER_VALUE.fullmatch(value) for value in sent.values()):
        raise ConfigError(
            f"The API key or a header of the model {model} has a character that HTTP does not allow. "
            "Copy it again, without line breaks or curly quotes."
        )
    return Endpoint(*_shown(url), sent, tuple(secrets), credentials)


def endpoint_of(client: Any, base_url: object) -> Endpoint:
    """What can be told of a user's own client, which sends its own credentials."""
    url = urlsplit(str(base_url or ""))
    known = (*(getattr(client, name, None) for name in CLIENT_SECRETS), unquote(url.password or ""))
    secrets = tuple(value for value in known if isinstance(value, str) and len(value) >= SHORTEST)
    return Endpoint(*_shown(url), {}, secrets)


def without_credentials(error: ModelError, headers: Mapping[str, str]) -> ModelError:
    """Hide, in the error, the credentials that its request was sent with."""
    tokens = (value.rpartition(" ")[2] for name, value in headers.items() if is_secret_name(name))
    error.args = (without_values(str(error), (token for token in tokens if len(token) >= SHORTEST)),)
    return error


def _shown(url: SplitResult) -> tuple[str, str]:
    """The URL and its host, without a password or a query."""
    host = url.netloc.rpartition("@")[2]
    return f"{url.scheme}://{host}{url.path.rstrip('/')}" if host else "", host


def _checked_url(model: str, variables: Variables, url: str | None) -> SplitResult:
    way_out = f"Set {variables.url}, or pass base_url=, in the form http://host:port/path."
    if not url:
        raise ConfigError(f"The model {model} has no base URL. {way_out}")
    try:
        parts = urlsplit(url.strip())
        # An "@" in the path is the end of a password with a "/" in it.
        plain = parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.path)
        if plain and parts.scheme in ("http", "https") and parts.hostname:
            return parts
    except ValueError:
        pass
    raise ConfigError(f"The base URL of the model {model} is not an HTTP URL without a query. {way_out}")
