"""What the models on Azure, Bedrock and Vertex share.

Each is one of the three wire formats at another address. The cloud's own library finds the credentials,
renews them and signs.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from perdure.infrastructure.config.env_file import Environment
from perdure.infrastructure.providers.anthropic import BREAKPOINT, AnthropicModel
from perdure.infrastructure.providers.credentials import ApiKey
from perdure.infrastructure.providers.model import StreamingModel
from perdure.infrastructure.providers.pricing import Price
from perdure.infrastructure.providers.prompt import Prompt
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import Duration

ANTHROPIC_VERSION = "2026-10-21"
"""The version of the Messages API that Anthropic's SDK asks for."""
PLACE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]*")
"""A region or a project. It becomes part of a URL."""


class ModelSettings(TypedDict, total=False):
    """The keyword arguments of every model class."""

    api_key: ApiKey | None
    base_url: str | None
    price: Price | None
    context_window: int | None
    timeout: Duration
    headers: Mapping[str, str] | None
    client: Any


class CloudModel(StreamingModel):
    """What the models that a cloud serves have in common."""

    def _request_options(self, sdk: Any, credentials: Mapping[str, str]) -> dict[str, Any]:
        # On a redirect to another host, the HTTP client drops no credential but Authorization.
        return super()._request_options(sdk, credentials) | {"follow_redirects": False}

    def _place(self, argument: str, given: str | None, *variables: str) -> str:
        """A region or a project, from the argument or else the first of the variables that is set."""
        value = given or next(filter(None, map(Environment().get, variables)), "")
        if not isinstance(value, str) or not PLACE.fullmatch(value):
            fault = f"the {argument} {value!r}, which is no valid name" if value else f"no {argument}"
            raise ConfigError(f"The model {self.name} has {fault}. Set {variables[0]}, or pass {argument}=.")
        return value

    def _check_library(self, library: str, variables: Iterable[str]) -> None:
        """The library sees no `.env`. Without a variable from there, it might act as somebody else."""
        self._check_installed(library)
        environment = Environment()
        for name in variables:
            if environment.get(name) and not os.environ.get(name, "").strip():
                raise ConfigError(
                    f"The model {self.name} gets its credentials from {library}, which does not read .env. "
                    f"Set {name} in the environment, as with dotenv.load_dotenv()."
                )


class ClaudeByPath(AnthropicModel):
    """The Messages API on Bedrock and Vertex, where the path names the model and the body the version."""

    def _body(self, prompt: Prompt) -> dict[str, Any]:
        body = super()._body(prompt)
        # Not every model here takes a breakpoint for the request as a whole. All take one on a block.
        if body.pop("cache_control") and (recent := body["messages"].recent):
            recent[-1]["content"][-1]["cache_control"] = BREAKPOINT
        return body | {"model": None, "anthropic_version": ANTHROPIC_VERSION}
