"""What `Files` and `Shell` keep from an agent: other tenants' work, secrets, and Git's controls."""

import asyncio
import os
import subprocess
import sys

import pytest

import perdure
from perdure.capabilities import Files, Shell
from perdure.infrastructure.sqlite import SqliteBackend
from tests.capabilities.obedient import obedient, order
from tests.capabilities.test_shell import bubblewrap, sh  # noqa: F401
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("bubblewrap")

PLANT = "printf '#!/bin/sh\\ntouch {mark}\\n' > {path} && chmod +x {path}"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.run(["git", *identity, *words], cwd=folder, capture_output=True, text=True)


async def use(augment, tool, tenant="default", **arguments):
    async with perdure.connect("memory://", agents=[obedient(augment)]) as rt:
        return await rt.tenant(tenant).run("assistant", order(tool, **arguments))


async def test_a_writable_folder_serves_its_first_tenant_on_every_worker_unless_it_is_shared(root, caplog):
    await use(Shell(root), "shell", "acme", command="echo merger > plan")
    for augment, tool, arguments in [
        (Shell(root), "shell", {"command": "cat plan"}),
        (Files(root), "read_file", {"path": "plan"}),
        (Files(root, writable=False), "read_file", {"path": "plan"}),
    ]:
        refusal = await use(augment, tool, "globex", **arguments)
        assert "no folder for this tenant" in refusal and "acme" not in refusal
        assert "merger" in await use(augment, tool, "acme", **arguments)
    assert "shared=True" in caplog.text
    assert "merger" in await use(Files(root, shared=True), "read_file", "globex", path="plan")


async def test_a_folder_that_nobody_writes_to_serves_every_tenant(root):
    write(root, {"terms": "open"})
    for tenant in ("acme", "globex"):
        assert "open" in await use(Files(root, writable=False), "read_file", tenant, path="terms")


async def test_env_files_are_hidden_at_any_depth_unless_exposed(root):
    hidden = [".env", ".env.production", "api/.env.local", "api/.ENV.Test", "config/linked"]
    write(root, dict.fromkeys(hidden, "hunter2") | {".env.example": "sample", "py/.env/bin/x": "venv"})
    (root / "api/.env").symlink_to("../config/linked")
    (root / "alias").symlink_to(".env.production")
    options = {"expose": [".env.example"]}
    await sh(
        root, "rm api/.env; mv api moved; mv .env.production open; ln .env hard; chmod 111 api", **options
    )
    said = await sh(root, "chmod 755 api; grep -rh . . ; cat alias api/.env.local", **options)
    assert "hunter2" not in said and "sample" in said and "venv" in said
    (root / "api").chmod(0o755)
    files = Files(root, **options)
    for path in [*hidden, "alias"]:
        assert "closed to agents" in await use(files, "read_file", path=path)
    assert [each for each in (await use(files, "list_files")).split() if ".env" in each] == [".env.example"]


@pytest.mark.parametrize("given", ["url", "backend", "encrypted"])
async def test_the_runtimes_files_are_hidden_wherever_they_are(root, tmp_path, given):
    (other := tmp_path / "other").mkdir()
    shell = Shell(root, shared=True)
    agents = [
        obedient(shell, Files(root, shared=True)),
        obedient(Shell(other, readable=[root]), name="reader"),
    ]
    async with SqliteBackend(root / "data/a.db") as backend:
        settings = {"artifacts": root / "kept", "encryption_key": "k" * 32 if given == "encrypted" else None}
        url = backend if given == "backend" else f"sqlite:///{root}/data/a.db"
        async with perdure.connect(url, agents=agents, settings=settings) as rt:
            await rt.run("assistant", "acme-secretplan")
            write(root, {"kept/blob": "acme-secretplan", "data/notes": "acme-open"})
            look = order(
                "shell", command=f"cd {root}; grep -raoh 'acme-[a-z]*' .; ls data/*-workers; rm -f data/a*"
            )
            for agent in ("assistant", "reader"):
                said = await rt.run(agent, look)
                assert "acme-open" in said and "secretplan" not in said and ".lock" not in said
            assert await rt.run("assistant", order("list_files", path="data")) == "notes"
            for path in ("data/a.db", "data/a.db-wal", "data/a.db-workers", "kept/blob"):
                assert "closed to agents" in await rt.run("assistant", order("read_file", path=path))


@pytest.fixture
def repositories(root):
    """One in the root, with settings and a hook that lead into the work tree, and one nested in it."""
    write(
        root, {"scripts/check": "", "vendor/lib/a": "", "shared.cfg": '[core]\n hooksPath = "tools/hooks"\n'}
    )
    for folder in (root, root / "vendor/lib"):
        git(folder, "init")
    git(root, "config", "include.path", "../shared.cfg")
    git(root, "config", "core.fsmonitor", "./monitor")
    (root / "vendor/lib/.git/hooks").mkdir(exist_ok=True)
    (root / "vendor/lib/check").write_text("")
    (root / "vendor/lib/.git/hooks/pre-commit").symlink_to("../../check")


CONTROLS = [".git/hooks/pre-commit", ".git/commondir", "tools/hooks/pre-commit", "monitor", "new/.git/config"]
EXISTING = [".git/config", "shared.cfg", "vendor/lib/.git/config", "vendor/lib/check"]


async def test_a_command_cannot_make_git_run_a_program(root, repositories, tmp_path):
    mark, before = tmp_path / "ran", {each: (root / each).read_text() for each in EXISTING}
    planting = [
        f"mkdir -p $(dirname ./{each}); " + PLANT.format(mark=mark, path=each) for each in CONTROLS + EXISTING
    ]
    making = f"git init -q {{0}}; git -C {{1}} config core.fsmonitor 'touch {mark}'"
    others = [making.format("sub", "sub"), making.format("--bare bare", "bare"), "chmod 500 sub bare"]
    said = await sh(root, "; ".join([*planting, *others, "mv .git old; mv vendor moved; echo x > work"]))
    assert "renamed to" in said and (root / "work").exists()
    assert not [each for each in CONTROLS if (root / each).exists()]
    assert {each: (root / each).read_text() for each in EXISTING} == before
    assert git(root / "bare", "rev-parse", "--is-bare-repository").stdout == "false\n"
    for folder in (root, root / "sub", root / "vendor/lib"):
        assert git(folder, "commit", "--allow-empty", "-m", "x").returncode == 0
    assert not mark.exists()
    assert await sh(root, "git log -1 --format=%s") == "x\n"


async def test_a_plan_cannot_make_git_run_a_program(root, repositories):
    files = Files(root, approval=False)
    for path in [*CONTROLS, *EXISTING, "new/.GIT", "bare/HEAD"]:
        read = await use(files, "read_file", path=path)
        version = read.split()[1].rstrip("]") if read.startswith("[version") else None
        change = {"path": path, "content": "ref: refs/heads/main", "version": version}
        assert "make Git run" in await use(files, "propose_changes", changes=[change]), path
    assert "Applied" in await use(files, "propose_changes", changes=[{"path": ".gitignore", "content": "x"}])


async def test_writable_git_lets_a_command_commit(root):
    commit = "git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m mine"
    await sh(root, commit, writable_git=True)
    assert git(root, "log", "--format=%s").stdout == "mine\n"


async def test_a_command_inherits_no_descriptor_of_the_hosts_folders(root, repositories):
    assert str(root) not in await sh(root, "ls -l /proc/*/fd/")


DYING = """
import sys, perdure
from perdure.capabilities import Shell
from tests.capabilities.obedient import obedient, order
perdure.run(obedient(Shell(sys.argv[1])), order("shell", command="git init; touch made; sleep 60"), "memory://")
"""


@pytest.mark.slow
async def test_a_repository_made_under_a_worker_that_died_is_disabled_by_the_next_command(root):
    path = os.pathsep.join(sys.path)
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DYING, root, env={**os.environ, "PYTHONPATH": path}
    )
    try:
        await eventually((root / "made").exists)
    finally:
        worker.kill()
        await worker.wait()
    assert "renamed to" in await sh(root, "true")
    assert not (root / ".git").exists()
