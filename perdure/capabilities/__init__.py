"""L2: augments that give an agent memory, knowledge, files, a shell and more."""

from perdure.capabilities.chains import Chains
from perdure.capabilities.mcp import MCP

__all__ = ["MCP", "Chains"]
