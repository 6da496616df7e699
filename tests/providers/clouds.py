"""The clouds as their libraries see them: a service that gives tokens, and how a request must show one."""

import base64
import hashlib
import hmac
import json
import re
import struct
import threading
import time
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from tests.providers.wires import CHAT, MESSAGES, RESPONSES
from tests.support.model_server import Received, Status, Stream

REGION = "eu-west-1"


class TokenService(ThreadingHTTPServer):
    """Answers as Azure's managed identity, an ECS task's role and Google's token exchange, all in one.

    Its tokens are about to expire until `expire` is called. Those that it gives afterwards last a day.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _TokenHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lifetime = 1
        self.issued = 0
        self.valid = set()

    def issue(self) -> str:
        self.issued += 1
        token = f"short-lived-{self.issued:04}"
        self.valid.add(token)
        return token

    def expire(self):
        self.valid.clear()
        self.lifetime = 86_400


class _TokenHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.server.issue()
        expires = int(time.time()) + self.server.lifetime
        answer = {
            "access_token": token,
            "token_type": "Bearer",
            "expires_in": self.server.lifetime,
            "AccessKeyId": "ASIATEST",
            "SecretAccessKey": f"secret-of-{token}",
            "Token": token,
            "Expiration": datetime.fromtimestamp(expires, UTC).isoformat(),
            "expires_on": str(expires),
        }
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


@contextmanager
def token_service():
    with TokenService() as service:
        thread = threading.Thread(target=service.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield service
        finally:
            service.shutdown()
            thread.join()


def token_of(request: Received) -> str | None:
    """The token that a request shows. If it is signed, the signature must be right."""
    authorization = request.headers.get("authorization", "")
    signed = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=\w+/(.+), SignedHeaders=(.+), Signature=(.+)", authorization
    )
    if not signed:
        return authorization.removeprefix("Bearer ")
    scope, names, signature = signed.groups()
    token = request.headers["x-amz-security-token"]
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", quote(request.path), "", headers, names, _sha256(request.raw)])
    statement = "\n".join(
        ["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, _sha256(canonical.encode())]
    )
    key = f"AWS4secret-of-{token}".encode()
    for part in (scope[:8], REGION, "bedrock", "aws4_request", statement):
        key = hmac.digest(key, part.encode(), "sha256")
    return token if key.hex() == signature else None


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def frame(payload: dict, kind="event", name="chunk") -> bytes:
    """One message of AWS's binary event stream."""
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH{len(value)}s", len(key), key.encode(), 7, len(value), value.encode())
        for key, value in {":message-type": kind, f":{kind}-type": name}.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def framed(events, end=b"") -> Status:
    frames = (frame({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}) for event in events)
    return Status(200, b"".join(frames) + end, {"Content-Type": "application/vnd.amazon.eventstream"})


@dataclass(frozen=True)
class Cloud:
    model: str
    wire: object
    path: str
    sent_as: str | None
    """The body's `model`."""

    def reply(self, *arguments, **fields) -> Stream | Status:
        stream = self.wire.reply(*arguments, **fields)
        return framed(stream.events) if self.path.startswith("/model/") else stream


_PROJECT = "/v1/projects/acme/locations/europe-west1"
AZURE, FOUNDRY, BEDROCK_CLAUDE, BEDROCK, VERTEX_CLAUDE, VERTEX = CLOUDS = (
    Cloud("azure:gpt-5.4-mini", RESPONSES, "/openai/v1/responses", "gpt-5.4-mini"),
    Cloud("azure:claude-sonnet-4-6", MESSAGES, "/anthropic/v1/messages", "claude-sonnet-4-6"),
    Cloud(
        "bedrock:eu.anthropic.claude-sonnet-4-6",
        MESSAGES,
        "/model/eu.anthropic.claude-sonnet-4-6/invoke-with-response-stream",
        None,
    ),
    Cloud("bedrock:openai.gpt-oss-120b-1:0", CHAT, "/openai/v1/chat/completions", "openai.gpt-oss-120b-1:0"),
    Cloud(
        "vertex:claude-sonnet-4-5@20250929",
        MESSAGES,
        f"{_PROJECT}/publishers/anthropic/models/claude-sonnet-4-5@20250929:streamRawPredict",
        None,
    ),
    Cloud(
        "vertex:gemini-2.5-pro",
        CHAT,
        f"{_PROJECT}/endpoints/openapi/chat/completions",
        "google/gemini-2.5-pro",
    ),
)
GEMINI = Cloud("gemini:gemini-2.5-pro", CHAT, "/v1beta/openai/chat/completions", "gemini-2.5-pro")
OPENROUTER = Cloud(
    "openrouter:anthropic/claude-sonnet-4.6", CHAT, "/api/v1/chat/completions", "anthropic/claude-sonnet-4.6"
)


def addresses(url: str) -> dict[str, str]:
    """The variables that point every provider at one server."""
    return {
        "AZURE_OPENAI_ENDPOINT": f"{url}/",
        "ANTHROPIC_FOUNDRY_BASE_URL": f"{url}/anthropic/",
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url,
        "AWS_REGION": REGION,
        "VERTEX_BASE_URL": f"{url}/v1",
        "GOOGLE_CLOUD_PROJECT": "acme",
        "GOOGLE_CLOUD_LOCATION": "europe-west1",
        "GEMINI_BASE_URL": f"{url}/v1beta/openai",
        "OPENROUTER_BASE_URL": f"{url}/api/v1",
    }


def identities(url: str, folder) -> dict[str, str]:
    """The variables that have each cloud's library fetch its tokens from the service at this URL."""
    (folder / "subject").write_text("a workload")
    account = {
        "type": "external_account",
        # For a real pool in Google's own universe, the library would also ask one of Google's hosts.
        "audience": "loopback",
        "universe_domain": "loopback.test",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": url,
        "credential_source": {"file": str(folder / "subject")},
    }
    (folder / "account.json").write_text(json.dumps(account))
    return {
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "IDENTITY_ENDPOINT": url,
        "IDENTITY_HEADER": "of-this-app",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": url,
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "account.json"),
    }
