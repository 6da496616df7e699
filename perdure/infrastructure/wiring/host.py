"""The stores of one runtime, each opened when it is first asked for."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from perdure.infrastructure.storage.sealing import NoEncryption
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.sealing import StoreSealer

T = TypeVar("T")


class LazyHost:
    def __init__(self, backend: Backend) -> None:
        self.openers: dict[Any, Callable[[], Any]] = {StoreSealer: NoEncryption}
        self.openers.update(getattr(backend, "stores", {}))
        self._backend = type(backend).__name__
        self._stores: dict[Any, Any] = {}
        self._opening: dict[Any, asyncio.Lock] = {}

    async def store(self, kind: Callable[..., T]) -> T:
        if kind not in self.openers:
            raise ConfigError(f"{self._backend} has no {kind.__name__}. Give the augment one as store=.")
        async with self._opening.setdefault(kind, asyncio.Lock()):
            if kind not in self._stores:
                opened = self.openers[kind]()
                self._stores[kind] = await opened if inspect.isawaitable(opened) else opened
        return cast(T, self._stores[kind])
