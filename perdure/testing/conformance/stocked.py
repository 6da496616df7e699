"""The stores that a backend may have for augments."""

from collections.abc import Callable
from typing import TypeVar
from unittest import SkipTest

from perdure.infrastructure.wiring.host import LazyHost
from perdure.kernel.runtime.backend import Backend

T = TypeVar("T")


async def stocked(backend: Backend, kind: Callable[..., T]) -> T:
    """The backend's store of this kind. Skips the test if the backend has none."""
    host = LazyHost(backend)
    if kind not in host.openers:
        raise SkipTest(f"The backend has no {kind.__name__}.")
    return await host.store(kind)
