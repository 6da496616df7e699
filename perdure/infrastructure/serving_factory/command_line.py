"""What commands need in order to work on a database with no runtime."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from perdure.fabric.storage.artifacts import SHELF as ARTIFACTS
from perdure.infrastructure import backends
from perdure.infrastructure.config import env_file
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.wiring import encryption
from perdure.kernel.runtime.backend import Backend


def load(**arguments: Any) -> Settings:
    """The settings of the command line, which owns its process and so exports `.env` first."""
    env_file.Environment().export()
    return load_settings(**arguments)


def open_backend(url: str | None = None, **settings: Any) -> AbstractAsyncContextManager[Backend]:
    return backends.opened(load_settings(settings, url=url))


async def rekey_database(settings: Settings, age: tuple[str, str] | None = None) -> Mapping[str, Any]:
    """Seal all that is stored with the first key, and return each store's sealed and damaged rows.

    `age` is the URL and graph of an `AGEGraphStore`.
    """
    return await encryption.rekey(settings, ARTIFACTS, age)
