"""L2: augments that give an agent memory, knowledge, files, a shell and more."""

from perdure.capabilities.knowledge.augment import Knowledge
from perdure.capabilities.memories import Memories
from perdure.capabilities.skills import Skills

__all__ = ["Knowledge", "Memories", "Skills"]
