"""`BlobStore`."""

from perdure.kernel.runtime.backend import Backend


class BlobStoreChecks:
    async def test_a_blob_can_be_put_twice_and_before_its_run_exists(self, backend: Backend) -> None:
        assert await backend.blobs.get("tenant", "run", "key") is None
        for _ in range(2):
            await backend.blobs.put("tenant", "run", "key", b"data")
            assert await backend.blobs.get("tenant", "run", "key") == b"data"

    async def test_a_blob_can_be_empty_or_large(self, backend: Backend) -> None:
        for key, data in [("empty", b""), ("large", bytes(range(256)) * 16_384)]:
            await backend.blobs.put("tenant", "run", key, data)
            stored = await backend.blobs.get("tenant", "run", key)
            assert isinstance(stored, bytes)
            assert stored == data

    async def test_a_blob_belongs_to_one_key_of_one_run_of_one_tenant(self, backend: Backend) -> None:
        places = [("t", "r", "k"), ("t", "r", "k2"), ("t", "r2", "k"), ("t2", "r", "k")]
        for n, place in enumerate(places):
            await backend.blobs.put(*place, b"%d" % n)
        for _ in range(2):
            await backend.blobs.delete(*places[0])
            assert [await backend.blobs.get(*place) for place in places] == [None, b"1", b"2", b"3"]
