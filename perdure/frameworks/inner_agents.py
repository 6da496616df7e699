"""Watches the agents that a guest's tools and callbacks run, of whichever framework they are."""

import logging
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module

logger = logging.getLogger("perdure")

_ADAPTERS = {
    "pydantic_ai.agent": "pydantic_ai",
    "agents.run": "openai_agents",
    "langchain.agents": "langchain",
}
"""By the module that runs a framework's agents. An application's own package may well be named `agents`."""


def watch_inner_agents() -> None:
    """Call this as a piece of recorded work begins. It imports no framework, as that takes seconds."""
    for watch in load_watchers():
        watch()


def load_watchers() -> list[Callable[[], None]]:
    """One for each framework that the application has imported."""
    found = (_watcher(adapter) for module, adapter in _ADAPTERS.items() if module in sys.modules)
    return [each for each in found if each]


@cache
def _watcher(adapter: str) -> Callable[[], None] | None:
    try:
        watch: Callable[[], None] = import_module(f"perdure.frameworks.{adapter}.inner_agents").watch
    except ImportError as error:  # the application has a release that the adapter does not support
        logger.warning("Agents of %s cannot be seen inside a durable agent's tools: %s", adapter, error)
        return None
    return watch
