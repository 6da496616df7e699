"""How an augment or a tool reaches what the factory has wired."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Host(Protocol):
    """Gives an augment or a tool the runtime's stores. `RunMeta.host` is one."""

    async def store(self, kind: Callable[..., T]) -> T:
        """This runtime's implementation of that Protocol, such as `TaskStore`. Raises `ConfigError`."""
