"""OpenAI's models and Claude on Azure, with a key or with Microsoft Entra ID."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from perdure.infrastructure.config.env_file import Environment
from perdure.infrastructure.providers.anthropic import AnthropicModel
from perdure.infrastructure.providers.cloud import CloudModel
from perdure.infrastructure.providers.credentials import ApiKey, CloudIdentity, Sign
from perdure.infrastructure.providers.endpoint import Endpoint, Variables
from perdure.infrastructure.providers.openai import OpenAIModel
from perdure.infrastructure.providers.served_model import Reseller

__all__ = ["AzureClaudeModel", "AzureModel"]

SCOPE = "https://cognitiveservices.azure.com/.default"
IDENTITY_VARIABLES = ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET", "AZURE_TOKEN_CREDENTIALS")
API_VERSION = re.compile(r"\?api-version=[\w.-]+\s*$")
API_PATH = re.compile(
    r"(?<!/)/(openai(/v1|/deployments/[^/]+)?(/responses|/chat/completions)?|anthropic(/v1(/messages)?)?)$"
)
"""What may follow a resource's address. After two slashes, the same word is a host's name."""


class _OnAzure(CloudModel):
    _root: ClassVar[str]
    """Where the API begins, below a resource's address."""

    def _find_endpoint(
        self, base_url: str | None, api_key: ApiKey | None, headers: Mapping[str, str]
    ) -> Endpoint:
        # The portal shows a resource's address alone, or with all or part of a request's path and version.
        url = base_url or Environment().get(self._variables.url)
        endpoint = super()._find_endpoint(url and API_VERSION.sub("", url), api_key, headers)
        return replace(endpoint, url=API_PATH.sub("", endpoint.url) + self._root)

    def _usual_credentials(self) -> CloudIdentity:
        self._check_library("azure.identity", IDENTITY_VARIABLES)
        advice = f"Run `az login`, give the machine a managed identity, or set {self._variables.keys[0]}."
        return CloudIdentity(_entra_id, advice)


class AzureModel(_OnAzure, OpenAIModel):
    """A deployment in Azure OpenAI, by its name. The base URL defaults to AZURE_OPENAI_ENDPOINT."""

    _reseller = Reseller("azure", extra="azure", in_price_list="azure", in_traces="azure.ai.openai")
    _variables = Variables("AZURE_OPENAI_ENDPOINT", ("AZURE_OPENAI_API_KEY",), key_header="Api-Key")
    _root = "/openai/v1"


class AzureClaudeModel(_OnAzure, AnthropicModel):
    """A deployment of Claude in Microsoft Foundry. The base URL defaults to ANTHROPIC_FOUNDRY_BASE_URL."""

    _reseller = Reseller("azure", extra="azure", in_price_list="azure", in_traces="azure.ai.inference")
    _variables = Variables(
        "ANTHROPIC_FOUNDRY_BASE_URL", ("ANTHROPIC_FOUNDRY_API_KEY",), key_header="X-Api-Key"
    )
    _root = "/anthropic"


def _entra_id() -> Sign:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    token = get_bearer_token_provider(DefaultAzureCredential(), SCOPE)
    return lambda url, body: {"Authorization": f"Bearer {token()}"}
