"""The stores of one runtime, each opened when it is first asked for."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from perdure.infrastructure.storage.sealing import NoEncryption
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.sealing import StoreSealer

T = TypeVar("T")


class LazyHost:
    """The host that augments get. `openers` adds what the runtime offers beside the backend's own stores."""

    def __init__(self, backend: Backend, openers: Mapping[Any, Callable[[], Any]] | None = None) -> None:
        self.openers: Mapping[Any, Callable[[], Any]] = {
            StoreSealer: NoEncryption,  # an encrypted backend's `stores` has the real one
            **getattr(backend, "stores", {}),
            **(openers or {}),
        }
        self._backend_name = type(backend).__name__
        self._stores: dict[Any, Any] = {}
        self._opening: dict[Any, asyncio.Lock] = {}

    async def store(self, kind: Callable[..., T]) -> T:
        if kind not in self.openers:
            raise ConfigError(f"{self._backend_name} has no {kind.__name__}. Give the augment one as store=.")
        async with self._opening.setdefault(kind, asyncio.Lock()):
            if kind not in self._stores:
                opened = self.openers[kind]()
                self._stores[kind] = await opened if inspect.isawaitable(opened) else opened
        return cast(T, self._stores[kind])
