"""`memory://`: the reference backend. Nothing outlives the process."""

from perdure.infrastructure.in_memory.backend import InMemoryBackend

__all__ = ["InMemoryBackend"]
