"""Optional dependencies, and warnings that are given only once."""

import importlib.util
import logging
from functools import lru_cache

from perdure.kernel.core.errors import ConfigError

EXTRAS = {
    "anthropic": "anthropic",
    "openai": "openai",
    "azure": "azure.identity",
    "bedrock": "botocore",
    "vertex": "google.auth",
    "gemini": "openai",
    "openrouter": "openai",
    "pydantic-ai": "pydantic_ai",
    "openai-agents": "agents",
    "langchain": "langchain",
    "postgres": "asyncpg",
    "redis": "redis",
    "chains": "pydantic_monty",
    "mcp": "mcp",
    "embeddings": "onnxruntime",
    "office": "office_oxide",
    "otel": "opentelemetry.sdk",
    "pdf": "pypdf",
    "vectors": "numpy",
    "server": "fastapi",
    "a2a": "a2a",
    "agui": "ag_ui",
    "telegram": "telegram",
}
"""Each extra, with the module that shows that it is installed."""


def installed(extra: str) -> bool:
    try:
        return importlib.util.find_spec(EXTRAS[extra]) is not None
    except ModuleNotFoundError:  # the package above a dotted name
        return False


def need(extra: str, what: str) -> None:
    """Raise a `ConfigError` that names the extra, unless it is installed.

    `what` is the feature that needs it.
    """
    if not installed(extra):
        raise ConfigError(
            f"{what} needs the package {EXTRAS[extra]}. Install Perdure with its [{extra}] extra."
        )


@lru_cache(maxsize=1024)  # bounded, because a message may contain a name that a user or a server chose
def warn_once(message: str) -> None:
    """Log a warning that would otherwise be repeated at every call."""
    logging.getLogger("perdure").warning("%s", message)
