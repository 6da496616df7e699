"""The optional dependencies."""

import importlib.util

from perdure.kernel.core.errors import ConfigError

EXTRAS = {
    "anthropic": "anthropic",
    "openai": "openai",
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
    if not installed(extra):
        raise ConfigError(
            f"{what} needs the package {EXTRAS[extra]}. Install Perdure with its [{extra}] extra."
        )
