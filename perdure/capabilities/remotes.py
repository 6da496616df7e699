"""What the clients of MCP and A2A have in common."""

from collections.abc import Iterable
from typing import Any

from perdure.kernel.core.content import File, Image
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.secrets import SHORTEST

REFUSALS = {401: "Check its credentials.", 403: "Check its permissions.", 429: "Try again later."}
"""The HTTP statuses which show that a request has had no effect, with what to do about each."""

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def check_header(name: str, value: Any) -> None:
    """The message does not quote the value, which may be a secret."""
    if not (isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()):
        raise ConfigError(f"The header {name} must be one line of ASCII, with no space at either end.")


def to_mask(secrets: Iterable[str]) -> set[str]:
    """The secrets, and the token of each "Bearer token", without those too short to tell from other text."""
    forms = (form for secret in secrets for form in (secret, secret.rpartition(" ")[2]))
    return {form for form in forms if len(form) >= SHORTEST}


def attachment(data: bytes, media_type: str | None, name: str = "") -> Image | File:
    """An `Image` if models can see that type, and else a `File`."""
    if media_type in _PICTURES:
        return Image(data, media_type)
    return File(data, media_type or "application/octet-stream", name)
