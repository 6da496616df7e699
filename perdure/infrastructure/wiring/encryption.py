"""From the setting `encryption_key` to a backend that seals. `cryptography` is imported only if it is set."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, cast

from perdure.infrastructure import backends
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.storage import sealing
from perdure.infrastructure.storage.folder_blobs import FolderBlobStore
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.sealing import Sealing
from perdure.kernel.storage.blobs import OutsideBlobStore

if TYPE_CHECKING:
    from perdure.infrastructure.encryption.keys import Secrets

State = Literal["off", "unsealed", "partial", "rotating", "sealed"]


def secrets_of(settings: Settings) -> "Secrets | None":
    """The keys in the setting `encryption_key`, or None if it is not set.

    Raises `ConfigError` for a weak one.
    """
    if settings.encryption_key is None:
        return None
    from perdure.infrastructure.encryption.keys import Secrets

    return Secrets(settings.encryption_key.get_secret_value())


async def encrypted(backend: Backend, settings: Settings) -> tuple[Backend, OutsideBlobStore | None]:
    """The backend and the folder of artifacts, as the runtime is to use them.

    With a key, this seals a database that is not sealed yet. A missing or wrong one is a `ConfigError`.
    """
    backend_sealing: Sealing | None = getattr(backend, "sealing", None)
    if (secrets := secrets_of(settings)) is None:
        if backend_sealing and await backend_sealing.keyring():
            raise sealing.missing_key()
        return backend, FolderBlobStore(settings.artifacts) if settings.artifacts else None
    if backend_sealing is None:
        raise ConfigError(
            f"The setting encryption_key needs a backend with the member `sealing`, which "
            f"{type(backend).__name__} lacks. Implement perdure.kernel.Sealing, or leave the key out."
        )
    from perdure.infrastructure.encryption.backend import SealedBackend
    from perdure.infrastructure.encryption.blobs import SealedFolder
    from perdure.infrastructure.encryption.keyring import LiveKeyring

    keyring = await LiveKeyring.open(backend_sealing, secrets)
    folder = SealedFolder(settings.artifacts, keyring) if settings.artifacts else None
    return SealedBackend(backend, keyring), folder


async def inspected(backend: Backend, settings: Settings) -> tuple[Backend, State]:
    """A built-in backend to read from, and how far its encryption has got. This seals nothing."""
    secrets = secrets_of(settings)
    if (stored := await cast(Any, backend).sealing.keyring()) is None:
        return backend, "unsealed" if secrets else "off"
    opened, _ = await encrypted(backend, settings)
    assert secrets is not None
    if stored.key_id != secrets.ids[0]:
        return opened, "rotating"
    return opened, "partial" if len(secrets.unlock(stored).in_use) > 1 else "sealed"


async def rekey(settings: Settings, artifact_shelf: str, age: tuple[str, str] | None) -> Mapping[str, Any]:
    """Open the database and its outside stores, and seal them all with the first key of the setting."""
    if (secrets := secrets_of(settings)) is None:
        raise ConfigError(
            "There is no key to seal with. Set PERDURE_ENCRYPTION_KEY: to a new key, which you can make "
            "with `openssl rand -hex 32`, or to NEW,OLD to change keys."
        )
    from perdure.infrastructure.encryption import rekeying
    from perdure.infrastructure.encryption.keyring import LiveKeyring

    async with AsyncExitStack() as stack:
        graph = None
        if age:
            from perdure.infrastructure.postgres.age import AGEGraphStore

            graph = await stack.enter_async_context(AGEGraphStore(age[0], graph=age[1]))
        backend: Any = await stack.enter_async_context(backends.opened(settings))
        return await rekeying.rekey(
            await LiveKeyring.open(backend.sealing, secrets),
            backend.scheduler,
            await stack.enter_async_context(backend.sealing.tables()),
            folder=settings.artifacts,
            artifact_shelf=artifact_shelf,
            graph=graph,
            clear_cache=backend.clear_cache if settings.redis else None,
        )
