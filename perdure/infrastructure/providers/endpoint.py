"""Where a model is served, and the secrets that it takes to get in."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from perdure.infrastructure.config.env_file import Environment
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.secrets import SHORTEST, without_values


@dataclass(frozen=True, slots=True)
class Variables:
    """The environment variables of a provider. One that has a `default_url` always needs a key."""

    url: str
    keys: tuple[str, ...]
    default_url: str | None = None


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A model's server. `url` and `host` are safe to show, and `headers` carry the credentials."""

    url: str
    host: str
    headers: Mapping[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    def hide_secrets(self, text: str) -> str:
        return without_values(text, self.secrets)


def find_endpoint(
    model: str, variables: Variables, base_url: str | None, api_key: str | None, headers: Mapping[str, str]
) -> Endpoint:
    """The endpoint from the arguments, then the environment, then `.env`. No error of this quotes a value."""
    environment = Environment()
    url = _checked_url(model, variables, base_url or environment.get(variables.url) or variables.default_url)
    if api_key is None:
        api_key = next(filter(None, map(environment.get, variables.keys)), "")
    key = api_key.strip()
    # A server quotes a header's token without the scheme before it.
    tokens = (value.rpartition(" ")[2] for value in headers.values())
    secrets = [value for value in (key, *tokens) if len(value) >= SHORTEST]
    sent = {"Authorization": f"Bearer {key}"} if key else {}
    if url.username or url.password:
        # The HTTP client logs every URL, so the password moves to the header that it stands for.
        user = unquote(url.username or "")
        password = unquote(url.password or "")
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        sent = {"Authorization": f"Basic {token}"}
        secrets += filter(None, (token, password or user, url.password))
    sent |= {name.title(): value for name, value in headers.items()}
    if variables.default_url and "Authorization" not in sent:
        raise ConfigError(
            f"The model {model} has no API key. Set {variables.keys[0]} in .env or the environment, "
            "or pass api_key=."
        )
    if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", value) for value in sent.values()):
        raise ConfigError(
            f"The API key or a header of the model {model} has a character that HTTP does not allow. "
            "Copy it again, without line breaks or curly quotes."
        )
    host = url.netloc.rpartition("@")[2]
    return Endpoint(f"{url.scheme}://{host}{url.path.rstrip('/')}", host, sent, tuple(secrets))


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
