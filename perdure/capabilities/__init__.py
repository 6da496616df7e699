"""L2: augments that give an agent memory, knowledge, files, a shell and more."""

from perdure.capabilities.memories import Memories

__all__ = ["Memories"]
