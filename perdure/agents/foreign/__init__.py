"""Tools of LangChain, OpenAI Agents and Pydantic AI, as ours.

A framework is imported only once one of its tools is met, and then it is loaded already.
"""

from importlib import import_module
from typing import Any

from perdure.agents.foreign.base import ForeignTool
from perdure.agents.foreign.unwrapped import unwrapped
from perdure.kernel.core.errors import ConfigError

_ADAPTERS = {
    ("langchain_core.tools.base", "BaseTool"): ("langchain", "LangChainTool"),
    ("agents.tool", "FunctionTool"): ("openai_agents", "OpenAIAgentsTool"),
    ("pydantic_ai.tools", "Tool"): ("pydantic_ai", "PydanticAITool"),
}
_COLLECTIONS = {
    ("langchain_core.tools.base", "BaseToolkit"): "*toolkit.get_tools()",
    ("pydantic_ai.toolsets.abstract", "AbstractToolset"): "*toolset.tools.values()",
}


def foreign_tool(candidate: Any) -> ForeignTool | None:
    """The adapter for another framework's tool, or None if this is no such thing."""
    if advice := unwrapped(candidate):
        raise ConfigError(f"What was given as a tool is {advice}")
    for kind in type(candidate).__mro__:
        place = (kind.__module__, kind.__name__)
        if place in _ADAPTERS:
            module, name = _ADAPTERS[place]
            adapter: ForeignTool = getattr(import_module(f"{__name__}.{module}"), name)(candidate)
            adapter.check()
            return adapter
        if place in _COLLECTIONS:
            raise ConfigError(
                f"{type(candidate).__name__} holds several tools. Give each: {_COLLECTIONS[place]}. "
                "For an MCP server, give augments=[MCP(...)]."
            )
    if type(candidate).__module__ in ("agents.tool", "pydantic_ai.native_tools"):
        raise ConfigError(
            f"{type(candidate).__name__} is a provider's own tool, and no function. "
            "Give a HostedTool or a ProviderDefinedTool instead."
        )
    return None
