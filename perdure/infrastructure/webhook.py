"""Posts one message, signed as Standard Webhooks (https://www.standardwebhooks.com) describes."""

import base64
import hmac
import time
import urllib.error
import urllib.request

from perdure.infrastructure.config.webhook import Webhook, keys_of


class NotAccepted(Exception):
    """The receiver answered, and not with a success."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would turn the post into a GET, whose success would pass for a delivery."""

    def redirect_request(self, *arguments: object, **more: object) -> None:
        return None


def post(webhook: Webhook, id: str, body: bytes, timeout: float) -> None:
    """Blocks until the receiver has answered. No error that it raises has the URL's path or query."""
    timestamp = str(int(time.time()))  # the receiver compares it with the real time
    signed = f"{id}.{timestamp}.".encode() + body
    digests = [hmac.digest(key, signed, "sha256") for key in keys_of(webhook.secret)]
    headers = {
        "content-type": "application/json",
        "user-agent": "Perdure",
        "webhook-id": id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(each).decode()}" for each in digests),
    }
    request = urllib.request.Request(webhook.url.get_secret_value(), body, headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request, timeout=timeout).close()
    except urllib.error.HTTPError as error:
        error.close()
        # The receiver chooses the rest of its answer, and may quote the URL in it.
        raise NotAccepted(f"It answered with HTTP {error.code}.") from None
    except OSError:
        raise
    except Exception as error:
        raise NotAccepted(f"Its answer could not be read ({type(error).__name__}).") from None
