"""Gemini and Claude on Google's Vertex AI, with Application Default Credentials."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Unpack
from urllib.parse import quote

from perdure.infrastructure.providers.cloud import ClaudeByPath, CloudModel, ModelSettings
from perdure.infrastructure.providers.credentials import ApiKey, CloudIdentity, Sign
from perdure.infrastructure.providers.endpoint import Endpoint, Variables
from perdure.infrastructure.providers.gemini import GeminiModel
from perdure.infrastructure.providers.prompt import Prompt
from perdure.infrastructure.providers.served_model import Reseller

__all__ = ["VertexClaudeModel", "VertexModel"]

SCOPE = "https://www.googleapis.com/auth/cloud-platform"
HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
"""Any other location is a region, whose host is named after it."""


class _OnVertex(CloudModel):
    _reseller = Reseller("vertex", extra="vertex", in_price_list="google", in_traces="gcp.vertex_ai")
    _root: ClassVar[str] = ""
    """Where the API begins, below a project's location."""

    def __init__(
        self,
        name: str,
        *,
        project: str | None = None,
        location: str | None = None,
        **settings: Unpack[ModelSettings],
    ) -> None:
        """`project` defaults to GOOGLE_CLOUD_PROJECT, and `location` to GOOGLE_CLOUD_LOCATION."""
        self._project = project
        self._location = location
        super().__init__(name, **settings)
        self.name = name.removeprefix("google/")  # as the price list has it

    def _find_endpoint(
        self, base_url: str | None, api_key: ApiKey | None, headers: Mapping[str, str]
    ) -> Endpoint:
        project = self._place("project", self._project, "GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
        location = self._place("location", self._location, "GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")
        host = HOSTS.get(location, f"{location}-aiplatform.googleapis.com")
        self._variables = Variables("VERTEX_BASE_URL", (), f"https://{host}/v1")
        endpoint = super()._find_endpoint(base_url, api_key, headers)
        return replace(endpoint, url=endpoint.url + _below(project, location) + self._root)

    def _usual_credentials(self) -> CloudIdentity:
        self._check_library("google.auth", ["GOOGLE_APPLICATION_CREDENTIALS"])
        advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        return CloudIdentity(_application_default, advice)


class VertexModel(_OnVertex, GeminiModel):
    """Gemini on Vertex, or another publisher's model that speaks Chat Completions, as "publisher/name"."""

    _root = "/endpoints/openapi"

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        return super()._body(prompt) | {"model": self.name if "/" in self.name else f"google/{self.name}"}


class VertexClaudeModel(_OnVertex, ClaudeByPath):
    """Claude on Vertex."""

    _client_classes = ("AsyncAnthropicVertex",)

    def __init__(
        self,
        name: str,
        *,
        project: str | None = None,
        location: str | None = None,
        **settings: Unpack[ModelSettings],
    ) -> None:
        super().__init__(name, project=project, location=location, **settings)
        self._path = f"/publishers/anthropic/models/{quote(name, safe='@')}:streamRawPredict"
        if client := self._given_client:  # whose base URL names no project
            project = self._place("project", project or client.project_id, "GOOGLE_CLOUD_PROJECT")
            below = _below(project, client.region)
            self._path = below + self._path
            self.server_url += below


def _below(project: str, location: str) -> str:
    return f"/projects/{project}/locations/{location}"


def _application_default() -> Sign:
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any = google.auth.default(scopes=[SCOPE])[0]
    transport = Request()

    def sign(url: str, body: bytes) -> Mapping[str, str]:
        headers: dict[str, str] = {}
        credentials.before_request(transport, "POST", url, headers)  # renews a token that is about to expire
        return {name.title(): value for name, value in headers.items()}

    return sign
