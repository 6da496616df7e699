from types import SimpleNamespace

import pytest

import perdure
from perdure import Context, RunFailed, ToolContext, tool, workflow
from perdure.infrastructure.storage.folder_blobs import FolderBlobStore
from perdure.kernel import BlobStore
from perdure.testing.conformance.blobs import BlobStoreChecks


class TestFolder(BlobStoreChecks):
    @pytest.fixture
    def backend(self, tmp_path):
        return SimpleNamespace(blobs=FolderBlobStore(tmp_path / "new" / "artifacts"))


@tool(effect="idempotent")
async def keep(ctx: ToolContext, text: str) -> None:
    await (await ctx.host.store(BlobStore)).put(ctx.tenant, ctx.run_id, "../../../report", text.encode())


@tool(effect="read")
async def fetch(ctx: ToolContext, run_id: str) -> bool:
    return await (await ctx.host.store(BlobStore)).get(ctx.tenant, run_id, "../../../report") is not None


@workflow
async def writer(ctx: Context, text: str) -> None:
    await ctx.call(keep, text)


@workflow
async def reader(ctx: Context, run_id: str) -> bool:
    return await ctx.call(fetch, run_id)


def kept(folder):
    return sorted(path.read_text() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("in_folder", [False, True])
async def test_an_artifact_stays_in_its_tenant_and_is_erased_with_its_run(connect, tmp_path, in_folder):
    folder = tmp_path / "artifacts"
    async with connect(writer, reader, settings={"artifacts": folder if in_folder else None}) as rt:
        for name in "ab":
            await rt.run(writer, name, id=name, thread=name)
        assert (await rt.run(reader, "a"), await rt.tenant("other").run(reader, "a")) == (True, False)
        await rt.delete(writer, "a")
        assert (await rt.run(reader, "a"), await rt.run(reader, "b")) == (False, True)
    assert kept(folder) == ["b"] * in_folder


async def test_pruning_finishes_an_erasure_that_missed_the_folder(connect, tmp_path):
    folder = tmp_path / "artifacts"
    async with connect(writer, settings={"artifacts": folder}) as rt, connect(worker=False) as elsewhere:
        for name in "ab":
            await rt.run(writer, name, thread=name)
        await elsewhere.delete(writer, "a")
        assert kept(folder) == ["a", "b"]
        await rt.prune(older_than=3600)
    assert kept(folder) == ["b"]


async def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (file := tmp_path / "file").touch()
    async with perdure.connect("memory://", agents=[writer], settings={"artifacts": file}) as rt:
        with pytest.raises(RunFailed, match="cannot hold artifacts"):
            await rt.run(writer, "text")
