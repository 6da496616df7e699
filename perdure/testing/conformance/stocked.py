"""The stores that a backend may have for augments."""

from collections.abc import Callable
from typing import TypeVar, cast

from perdure.agents.values import resolved
from perdure.kernel.runtime.backend import Backend, Stocked

T = TypeVar("T")


async def stocked(backend: Backend, kind: Callable[..., T]) -> T:
    """Skips the test if the backend has none."""
    if not isinstance(backend, Stocked) or kind not in backend.stores:
        import pytest

        pytest.skip(f"This backend has no {kind.__name__}.")
    return cast(T, await resolved(backend.stores[kind]()))
