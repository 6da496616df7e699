import asyncio
import codecs
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from perdure import Agent, Approval, ConfigError
from perdure.capabilities import Files
from perdure.capabilities.files.tree import Tree, version_of
from perdure.testing import FunctionModel, ScriptedModel, call
from tests.capabilities.dying_editor import editor

BEFORE = {"a.txt": b"one\ntwo\n\n", "b.txt": b"old", "c.txt": b"gone\n"}
AFTER = {"a.txt": b"one\n2\n\n", "b.txt": b"new\n", "new/d.txt": b"made\n"}
PLAN = [
    {"path": "new/d.txt", "content": "made\n"},
    {"path": "c.txt", "version": version_of(BEFORE["c.txt"]), "delete": True},
    {"path": "b.txt", "version": version_of(BEFORE["b.txt"]), "content": "new\n"},
    {"path": "a.txt", "version": version_of(BEFORE["a.txt"]), "edits": [{"old": "two", "new": "2"}]},
]


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    for name, data in BEFORE.items():
        (root / name).write_bytes(data)
    return root


def contents(root):
    files = [each for each in root.rglob("*") if each.is_file() and ".perdure" not in each.parts]
    return {str(each.relative_to(root)): each.read_bytes() for each in files}


async def use(files, tool, tenant="default", **arguments):
    model = FunctionModel(lambda said: said[-1].text if said[-1].role == "tool" else call(tool, **arguments))
    async with perdure.connect("memory://", agents=[Agent("a", model=model, augments=[files])]) as rt:
        run = await rt.tenant(tenant).start("a", "go")
        assert not (await run.wait()).requests
        return await run.result()


async def proposed(rt, agent="editor"):
    run = await rt.start(agent, "go", id="plan")
    (request,) = (await run.wait()).requests
    return request


async def approved(rt, request):
    await rt.approve(request.id)
    return await (await rt.get("plan")).result()


async def test_another_worker_applies_exactly_the_diff_that_was_approved(connect, root, tmp_path):
    async with connect(editor(root, PLAN, approval=Approval(to="ops"))) as rt:
        request = await proposed(rt)
    assert request.to == "ops" and contents(root) == BEFORE
    (copy := tmp_path / "copy").mkdir()
    for name, data in BEFORE.items():
        (copy / name).write_bytes(data)
    subprocess.run(["patch", "-p1", "--fuzz=0"], input=request.prompt.encode(), cwd=copy, check=True)
    async with connect(editor(root, approval=Approval(to="ops"))) as rt:
        assert f"a.txt: version {version_of(AFTER['a.txt'])}" in await approved(rt, request)
    assert contents(root) == contents(copy) == AFTER


@pytest.mark.parametrize("name", ["a.txt", "c.txt", "new/d.txt"])
async def test_a_plan_is_refused_if_a_file_changed_after_its_diff_was_shown(root, tmp_path, name):
    url = f"sqlite:///{tmp_path}/db"
    async with perdure.connect(url, agents=[editor(root, PLAN)]) as rt:
        request = await proposed(rt)
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(b"one\ntwo\nmine\n")
    async with perdure.connect(url, agents=[editor(root)]) as rt:
        assert f"not applied. {name}" in await approved(rt, request)
    assert contents(root) == {**BEFORE, name: b"one\ntwo\nmine\n"}


@pytest.mark.slow
async def test_the_command_line_shows_the_diff(root, tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    async with perdure.connect(url, agents=[editor(root, PLAN)]) as rt:
        await proposed(rt)
    shown = subprocess.check_output([sys.executable, "-m", "perdure", "requests", "--url", url], text=True)
    assert {"--- a/a.txt", "-two", "+2"} <= {line.strip() for line in shown.splitlines()}


async def killed_in_the_plan(root, url, renames):
    async with perdure.connect(url, agents=[editor(root, PLAN)]) as rt:
        request = await proposed(rt)
    async with perdure.connect(url, worker=False) as rt:
        await rt.approve(request.id)
    command = [sys.executable, "-m", "tests.capabilities.dying_editor", url, root, str(renames)]
    done = await asyncio.to_thread(subprocess.run, command, cwd=Path(__file__).parents[2], timeout=60)
    assert done.returncode == -signal.SIGKILL


async def recovered(root, url):
    async with perdure.connect(url, agents=[editor(root)], settings={"poll": 0.05}) as rt:
        run = await rt.get("plan")
        assert not (await run.wait()).requests
        assert not any((root / ".perdure/plans/open").iterdir())
        return await run.result()


@pytest.mark.parametrize("renames", [0, 1, 3, 6], ids=["staged", "committed", "half done", "unrecorded"])
@pytest.mark.slow
async def test_a_plan_is_applied_whole_across_a_kill(root, tmp_path, renames):
    await killed_in_the_plan(root, url := f"sqlite:///{tmp_path}/db", renames)
    assert (contents(root) not in (BEFORE, AFTER)) == (renames == 3)
    assert (await recovered(root, url)).startswith("Applied.")
    assert contents(root) == AFTER


@pytest.mark.slow
async def test_a_killed_plan_is_undone_if_a_file_changes_before_it_is_finished(root, tmp_path):
    await killed_in_the_plan(root, url := f"sqlite:///{tmp_path}/db", 4)
    (root / "a.txt").write_bytes(b"mine")
    assert "not applied" in await recovered(root, url)
    assert contents(root) == {**BEFORE, "a.txt": b"mine"} and not (root / "new").exists()


@pytest.mark.slow
async def test_a_plan_that_came_with_a_copied_folder_is_not_applied(root, tmp_path):
    await killed_in_the_plan(root, f"sqlite:///{tmp_path}/db", 1)
    copy = shutil.copytree(root, tmp_path / "copy")
    assert "copied from elsewhere" in await use(Files(copy), "list_files")
    assert contents(copy) == BEFORE


async def test_a_plan_is_undone_if_one_file_cannot_be_written(root, monkeypatch):
    replace = os.replace

    def failing(source, target, **folders):
        if target == "a.txt":
            raise OSError(errno.EROFS, "Read-only file system")
        replace(source, target, **folders)

    monkeypatch.setattr(os, "replace", failing)
    said = await use(Files(root, approval=False), "propose_changes", changes=PLAN)
    assert "a.txt could not be changed" in said and contents(root) == BEFORE


@pytest.mark.parametrize(
    ("mark", "encoding", "ends"),
    [
        (b"", "utf-8", ["\r\n", "\n", "\n"]),
        (b"", "cp1252", ["\r"] * 3),
        (b"", "utf-16-le", ["\n"] * 3),
        (codecs.BOM_UTF8, "utf-8", ["\r\n", "\r\n", ""]),
        (codecs.BOM_UTF16_BE, "utf-16-be", ["\r\n"] * 3),
        (codecs.BOM_UTF32_LE, "utf-32-le", ["\n"] * 3),
    ],
)
async def test_a_file_keeps_its_encoding_line_ends_and_mode(root, mark, encoding, ends):
    def saved(word):
        return mark + f"café{ends[0]}{word}{ends[1]}end{ends[2]}".encode(encoding)

    (file := root / "a.txt").write_bytes(saved("two"))
    file.chmod(0o751)
    head, _, text = (await use(Files(root), "read_file", path="a.txt")).partition("\n")
    assert text.startswith("café\ntwo\nend")
    change = {"path": "a.txt", "version": head[9:25], "edits": [{"old": "é\ntwo", "new": "é\nzwölf"}]}
    await use(Files(root, approval=False), "propose_changes", changes=[change])
    assert file.read_bytes() == saved("zwölf") and file.stat().st_mode & 0o7777 == 0o751


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({**PLAN[3], "edits": [{"old": "\n", "new": ""}]}, "more than once"),
        ({**PLAN[3], "edits": [{"old": "six", "new": ""}]}, "is not in a.txt"),
        ({**PLAN[3], "delete": True}, "exactly one"),
        ({"path": "a.txt", "content": ""}, "give its version"),
        ({"path": "new", "content": ""}, "clashes"),
        ({"path": "x\n+++ b/y", "content": ""}, "printable"),
        ({"path": "latin", "version": version_of(b"\xe9"), "content": "λ"}, "cp1252, which has no"),
    ],
)
async def test_a_faulty_plan_goes_back_to_the_model_and_nobody_is_asked(root, change, reason):
    (root / "latin").write_bytes(b"\xe9")
    assert reason in await use(Files(root), "propose_changes", changes=[PLAN[0], change])


@pytest.mark.parametrize("path", ["../out/key", "{out}/key", "door/key", "link", ".perdure/key"])
async def test_no_path_leads_out_of_the_root(root, tmp_path, path):
    for folder in (out := tmp_path / "out", root / ".perdure"):
        folder.mkdir()
        (folder / "key").write_text("hidden")
    (root / "door").symlink_to(out)
    (root / "link").symlink_to(out / "key")
    files, path = Files(root, approval=False), path.format(out=out)
    change = {"path": path, "version": version_of(b"hidden"), "delete": True}
    for said in [
        await use(files, "read_file", path=path),
        await use(files, "list_files", path=f"{path}/.."),
        await use(files, "propose_changes", changes=[change]),
    ]:
        assert "leads out of the folder" in said or "closed to agents" in said
    assert (out / "key").exists() and (root / ".perdure/key").exists()


async def test_a_link_made_after_the_path_was_checked_is_not_followed(root, tmp_path, monkeypatch):
    (tmp_path / "key").write_text("hidden")
    locate = Tree.locate

    def then_swap(*args):
        found = locate(*args)
        (root / "door").symlink_to(tmp_path)
        return found

    monkeypatch.setattr(Tree, "locate", then_swap)
    assert "cannot be opened" in await use(Files(root), "read_file", path="door/key")


async def test_long_files_come_in_pages_and_odd_ones_are_named(root):
    (root / "long").write_text("x" * 40_000 + "rest")
    (root / "image").write_bytes(b"\x89PNG\0\0\0\1")
    os.mkfifo(root / "pipe")
    files = Files(root)
    assert "offset=40000]" in await use(files, "read_file", path="long")
    assert (await use(files, "read_file", path="long", offset=40_000)).endswith("]\nrest")
    assert "not a text file" in await use(files, "read_file", path="image")
    assert "not a file" in await use(files, "read_file", path="pipe")


async def test_each_tenant_has_its_own_root(root):
    for tenant in ("north", "south"):
        (root / tenant / f"of-{tenant}").mkdir(parents=True)
    files = Files(lambda meta: root / meta.tenant)
    assert [await use(files, "list_files", each) for each in ("north", "south")] == ["of-north/", "of-south/"]


async def test_a_childs_plan_is_judged_against_its_own_root(root, tmp_path):
    (other := tmp_path / "other").mkdir()
    model = ScriptedModel([call("editor", input="go"), "done"])
    lead = Agent("lead", model=model, tools=[editor(root, PLAN)], augments=[Files(other)])
    async with perdure.connect("memory://", agents=[lead]) as rt:
        await approved(rt, await proposed(rt, lead))
    assert contents(root) == AFTER


async def test_a_missing_root_is_named_at_the_start(tmp_path):
    with pytest.raises(ConfigError, match="no folder at"):
        await use(Files(tmp_path / "absent"), "list_files")


@pytest.mark.parametrize("content", ["a\0b", "a\ud800b"], ids=["nul", "surrogate"])
async def test_a_plan_cannot_make_a_file_that_it_could_not_read_or_delete(root, content):
    said = await use(Files(root), "propose_changes", changes=[{"path": "new.txt", "content": content}])
    assert "Remove it" in said and contents(root) == BEFORE
