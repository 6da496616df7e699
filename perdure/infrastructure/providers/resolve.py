"""From "provider:name" to a model."""

from collections.abc import Callable
from urllib.parse import urlsplit

from perdure.infrastructure.config.env_file import Environment
from perdure.infrastructure.providers.anthropic import AnthropicModel
from perdure.infrastructure.providers.azure import AzureClaudeModel, AzureModel
from perdure.infrastructure.providers.bedrock import BedrockClaudeModel, BedrockModel
from perdure.infrastructure.providers.gemini import GeminiModel
from perdure.infrastructure.providers.openai import OpenAIModel
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel
from perdure.infrastructure.providers.openrouter import OpenRouterModel
from perdure.infrastructure.providers.pricing import Price
from perdure.infrastructure.providers.vertex import VertexClaudeModel, VertexModel
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.llm.client import LLMClient

OLLAMA_PORT = 11434
# Ollama cuts a longer prompt without a word, so its smallest default is the only safe guess.
OLLAMA_WINDOW = 4096


def resolve(model: str) -> LLMClient:
    """A new client, with its base URL and key from the environment or `.env`. Raises `ConfigError`."""
    provider, colon, name = model.partition(":")
    if not colon or provider not in PROVIDERS:
        raise ConfigError(
            f'The model {model!r} names no known provider. Write "provider:name", '
            f"where the provider is one of {', '.join(PROVIDERS)}."
        )
    if not name.strip():
        raise ConfigError(f'The model {model!r} has no name. Put one after the colon: "{provider}:NAME".')
    return PROVIDERS[provider](name.strip())


def _ollama(name: str) -> LLMClient:
    environment = Environment()
    window = environment.get("OLLAMA_CONTEXT_LENGTH") or "0"
    if not window.isdecimal():
        raise ConfigError(f"OLLAMA_CONTEXT_LENGTH is {window!r}. Set it to a number of tokens.")
    # The empty key keeps OPENAI_COMPATIBLE_API_KEY, which is for another server, from being sent.
    model = OpenAICompatibleModel(
        name,
        base_url=_ollama_url(environment.get("OLLAMA_HOST")),
        api_key="",
        price=Price(0, 0),
        context_window=int(window) or OLLAMA_WINDOW,
    )
    model.qualified_name = f"ollama:{name}"
    return model


def _ollama_url(host: str) -> str:
    """Reads OLLAMA_HOST as Ollama does: without a scheme, the host and the port may each be left out."""
    host = host.rstrip("/")
    if "://" not in host:
        try:
            parts = urlsplit(f"//{host}")
            port = "" if parts.port else f":{OLLAMA_PORT}"
        except ValueError:
            raise ConfigError("OLLAMA_HOST is not an address. Set it to host:port or to a URL.") from None
        host = f"http://{'' if parts.hostname else '127.0.0.1'}{parts.netloc}{port}{parts.path}"
    return f"{host.removesuffix('/v1')}/v1"


def _cloud(
    claude: Callable[[str], LLMClient], other: Callable[[str], LLMClient]
) -> Callable[[str], LLMClient]:
    """Each cloud serves Claude in Anthropic's format, and its other models in one of OpenAI's."""
    return lambda name: claude(name) if "claude" in name.lower() else other(name)


PROVIDERS: dict[str, Callable[[str], LLMClient]] = {
    "anthropic": AnthropicModel,
    "openai": OpenAIModel,
    "ollama": _ollama,
    "openai-compatible": OpenAICompatibleModel,
    "azure": _cloud(AzureClaudeModel, AzureModel),
    "bedrock": _cloud(BedrockClaudeModel, BedrockModel),
    "vertex": _cloud(VertexClaudeModel, VertexModel),
    "gemini": GeminiModel,
    "openrouter": OpenRouterModel,
}
