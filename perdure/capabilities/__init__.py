"""Augments that give an agent memory, knowledge, files, a shell and more."""

from perdure.capabilities.a2a.augment import A2A
from perdure.capabilities.chains import Chains
from perdure.capabilities.cron import Cron
from perdure.capabilities.files.augment import Files
from perdure.capabilities.graph import Graph
from perdure.capabilities.knowledge.augment import Knowledge
from perdure.capabilities.mcp.augment import MCP
from perdure.capabilities.memories import Memories
from perdure.capabilities.shell import Shell
from perdure.capabilities.skills import Skills
from perdure.capabilities.tasks import Tasks

__all__ = [
    "A2A",
    "MCP",
    "Chains",
    "Cron",
    "Files",
    "Graph",
    "Knowledge",
    "Memories",
    "Shell",
    "Skills",
    "Tasks",
]
