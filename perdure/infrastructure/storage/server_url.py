"""Server URLs, which hold passwords and so are never printed whole."""

from dataclasses import dataclass, field
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.secrets import without_values

_MAY_HOLD_AT = {
    *("user", "username", "password", "application_name", "client_name", "host", "options"),
    *("passfile", "sslpassword", "sslcert", "sslkey", "sslrootcert"),
}
"""In any other option, a bare @ is taken for the end of a password that holds a question mark."""


@dataclass(frozen=True)
class ServerUrl:
    parts: SplitResult = field(repr=False)
    options: dict[str, str] = field(repr=False)
    label: str
    """Names the server in messages."""
    _secrets: tuple[str, ...] = field(repr=False)

    def scrub(self, error: BaseException) -> str:
        """The text of a driver's error, without this URL's passwords."""
        return without_values(str(error).rstrip(".") or type(error).__name__, self._secrets)


def parse(url: str, server: str) -> ServerUrl:
    """Split a URL, or raise a `ConfigError` that quotes none of it. `server` is such as "Redis"."""
    malformed = ConfigError(
        f"The {server} URL cannot be read. Write it as scheme://user:password@host:port/database, "
        "and percent-encode any / ? # [ or ] in the password, and any @ in an option."
    )
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise malformed from None
    login, at, hosts = parts.netloc.rpartition("@")
    ports = [host.rpartition("]")[2].partition(":")[2] for host in hosts.split(",")]
    # An unescaped character can turn part of a password into a port, a path or an option.
    pairs = parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True)
    stray = parts.path + "".join(name for name, _ in pairs)
    stray += "".join(each for each in parts.query.split("&") if each.partition("=")[0] not in _MAY_HOLD_AT)
    if (
        parts.fragment
        or "@" in stray
        or not all(not port or (port.isdigit() and int(port) < 2**16) for port in ports)
    ):
        raise malformed
    user, colon, password = login.partition(":")
    options = dict(pairs)
    netloc = f"{quote(unquote(user), '')}{colon}{quote(unquote(password), '')}{at}{hosts}"
    secrets = {password, unquote(password), options.get("password"), options.get("sslpassword")}
    place = unquote(hosts) or options.get("host") or options.get("hostaddr") or "the local socket"
    label = f"{server} at {place}{unquote(parts.path)}"
    # A password that is also the user's or the database's name would be given away by the gaps.
    hidden = tuple(secret for secret in secrets if secret and secret != unquote(user) and secret not in label)
    return ServerUrl(parts._replace(netloc=netloc), options, label, hidden)
