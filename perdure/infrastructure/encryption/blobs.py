"""Blobs in the database or in a folder. A key is sealed too, as a tool may make it of content."""

import os
from dataclasses import dataclass
from pathlib import Path

from perdure.infrastructure.encryption import places
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import Keys
from perdure.infrastructure.storage.folder_blobs import DRAFT, FolderBlobStore, hashed
from perdure.kernel.storage.blobs import BlobStore


@dataclass
class SealedBlobStore:
    _inner: BlobStore
    _keyring: LiveKeyring

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        async def put(keys: Keys) -> None:
            *older, name = _names(keys, tenant, run_id, key)
            sealed = keys.writer(tenant).seal(data, places.blob(run_id, key))
            await self._inner.put(tenant, run_id, name, sealed)
            for each in older:
                await self._inner.delete(tenant, run_id, each)

        await self._keyring.by_name(put)

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        async def get(keys: Keys) -> bytes | None:
            for cipher in keys.ciphers(tenant):
                stored = await self._inner.get(tenant, run_id, cipher.seal_text(key, places.blob_key(run_id)))
                if stored is not None:
                    return cipher.open(stored, places.blob(run_id, key))
            return None

        found = await get(self._keyring.keys)  # only a miss can be the fault of old keys
        return await self._keyring.by_name(get) if found is None else found

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        async def delete(keys: Keys) -> None:
            for name in _names(keys, tenant, run_id, key):
                await self._inner.delete(tenant, run_id, name)

        await self._keyring.by_name(delete)


def _names(keys: Keys, tenant: str, run_id: str, key: str) -> list[str]:
    return [cipher.seal_text(key, places.blob_key(run_id)) for cipher in keys.ciphers(tenant)]


class SealedFolder:
    """Sealed blobs in a folder.

    A file's name is the sealed hash of its key, since the hash is all that `rekey` can learn of an old file.
    """

    def __init__(self, folder: str | os.PathLike[str], keyring: LiveKeyring) -> None:
        self._files = FolderBlobStore(folder, file_name=str)
        self._sealed = SealedBlobStore(self._files, keyring)
        self.erase = self._files.erase
        self.files = self._files.files

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        await self._sealed.put(tenant, run_id, hashed(key), data)

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        return await self._sealed.get(tenant, run_id, hashed(key))

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        await self._sealed.delete(tenant, run_id, hashed(key))

    async def reseal(self, keys: Keys, tenant: str, run_id: str, file: Path) -> bool:
        """Seal one of `files` with the newest key. Returns whether it needed that. Raises `Damaged`."""
        files = self._files
        old = file.name
        stored = None if old.startswith(keys.mark) else await files.get(tenant, run_id, old)
        if stored is None:
            return False
        if old.startswith(DRAFT):
            # One that is empty or has the newest mark is being written. A crash left any other.
            if stored and not stored.startswith(keys.mark.encode()):
                await files.delete(tenant, run_id, old)
            return False
        reader = keys.reader(tenant, old, places.blob_key(run_id))
        writer = keys.writer(tenant)
        key = reader.open_text(old, places.blob_key(run_id))
        place = places.blob(run_id, key)
        new = writer.seal_text(key, places.blob_key(run_id))
        sealed = writer.seal(reader.open(stored, place), place)
        if await files.get(tenant, run_id, new) is None:
            await files.put(tenant, run_id, new, sealed)
            # If the blob was deleted meanwhile, the new copy must not bring it back.
            if not file.exists() and await files.get(tenant, run_id, new) == sealed:
                await files.delete(tenant, run_id, new)
        await files.delete(tenant, run_id, old)
        return True
