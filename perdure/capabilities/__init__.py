"""L2: augments that give an agent memory, knowledge, files, a shell and more."""

from perdure.capabilities.files.augment import Files
from perdure.capabilities.shell import Shell

__all__ = ["Files", "Shell"]
