"""The setting `webhook`."""

import base64
import re
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, SecretStr, field_validator

SHORTEST_KEY = 24
"""In bytes, as Standard Webhooks asks."""

_HOW = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'


class Webhook(BaseModel):
    """Where requests and trouble are posted."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: SecretStr
    """A secret too, as many services put a token in its path."""
    secret: SecretStr
    """`whsec_` and a key in base64. With several, between commas, a post has a signature for each."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr) -> SecretStr:
        text = url.get_secret_value()
        try:
            parts = urlsplit(text)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # whose message may quote the URL
            is_valid = False
        if not (is_valid and re.fullmatch("[!-~]+", text)):
            raise ValueError("give an http:// or https:// URL, in ASCII and with no spaces")
        if "@" in parts.netloc:
            raise ValueError("leave the user and password out. The signature shows who is posting")
        return url

    @field_validator("secret")
    @classmethod
    def _check_secret(cls, secret: SecretStr) -> SecretStr:
        keys_of(secret)
        return secret


def keys_of(secret: SecretStr) -> list[bytes]:
    texts = [each.strip().removeprefix("whsec_") for each in secret.get_secret_value().split(",")]
    try:
        keys = [base64.b64decode(each + "=" * (-len(each) % 4), validate=True) for each in texts]
    except ValueError:
        raise ValueError(f"it is not whsec_ and then base64. {_HOW}") from None
    if min(map(len, keys)) < SHORTEST_KEY:
        raise ValueError(f"its key has fewer than {SHORTEST_KEY} bytes. {_HOW}")
    return keys
