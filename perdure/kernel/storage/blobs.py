"""Where large values go."""

from typing import Protocol


class BlobStore(Protocol):
    """Bytes under a key. Each blob belongs to one run, and is erased with it."""

    async def put(self, tenant: str, run_id: str, key: str, data: bytes) -> None:
        """Store durably. A key always names the same bytes, so a second put is harmless."""

    async def get(self, tenant: str, run_id: str, key: str) -> bytes | None:
        """The run's bytes under this key, or None."""

    async def delete(self, tenant: str, run_id: str, key: str) -> None:
        """Remove the run's bytes under this key, if there are any."""


class OutsideBlobStore(BlobStore, Protocol):
    """A blob store outside the backend's database, which the runtime must tell what has been erased."""

    async def erase(self, tenant: str, run_id: str) -> None:
        """Delete all of the run's blobs, if it has any."""
