import fcntl
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from perdure import Agent, ConfigError
from perdure.capabilities import Shell
from perdure.testing import FunctionModel, call
from tests.support.missing import missing
from tests.support.waiting import eventually

HOLD = "setsid flock held sh -c 'touch began; sleep 600' & until [ -e began ]; do sleep 0.01; done"
"""A daemon that keeps a lock for as long as it lives."""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    tried = subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"], capture_output=True)
    if tried.returncode:
        missing(f"bubblewrap cannot make its namespaces: {tried.stderr.decode()}")


def connect(shell):
    def reply(said):
        return said[-1].text if said[-1].role == "tool" else call("shell", command=said[-1].text)

    return perdure.connect("memory://", agents=[Agent("a", model=FunctionModel(reply), augments=[shell])])


async def sh(root, command, **options):
    async with connect(Shell(root, **options)) as rt:
        return await rt.run("a", command)


def released(root):
    with open(root / "held") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


async def test_a_command_works_in_its_root_and_reports_its_exit_code(bubblewrap, root):
    assert await sh(root, "echo a > made; cat made; echo b >&2; exit 3") == "a\nb\n[exit code 3]"
    assert (root / "made").read_text() == "a\n"


async def test_a_command_sees_none_of_the_hosts_secrets(bubblewrap, root, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "hidden")
    (root / ".perdure").mkdir()
    for file in (tmp_path / "key", root / ".perdure/key"):
        file.write_text("hidden")
    (root / "link").symlink_to(tmp_path / "key")
    said = await sh(root, "env; cat ../key link .perdure/key", env={"GIVEN": "yes"})
    assert "hidden" not in said and "GIVEN=yes" in said and said.count("No such file") == 3


async def test_a_command_writes_nowhere_else(bubblewrap, root, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "note").write_text("seen")
    command = "cat ../tools/note; touch ../tools/x ../x x"
    assert "seen" in await sh(root, command, readable=[tools], writable=False)
    assert not list(tmp_path.rglob("x"))


async def test_a_command_has_no_network(bubblewrap, root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo reached"
        assert "refused" in await sh(root, command)
        assert await sh(root, command, sandbox=False) == "reached\n"


@pytest.mark.parametrize(
    ("command", "limit", "expected"),
    [
        ("sleep 600", {"timeout": 0.2}, "more than 0.2 s"),
        ("for n in {1..20}; do sleep 600 & done; wait", {"processes": 10}, "more than 10 processes"),
        ("dd if=/dev/zero of=/dev/null bs=100M count=1", {"memory": 2**26}, "memory exhausted"),
        (
            "for n in 1 2 3; do dd if=/dev/zero bs=30M | sleep 600 & done; wait",
            {"memory": 2**26},
            "bytes of memory",
        ),
    ],
)
async def test_a_command_is_held_to_its_limits(bubblewrap, root, command, limit, expected):
    assert expected in await sh(root, command, **limit)


async def test_long_output_keeps_its_start_and_its_end(bubblewrap, root):
    said = await sh(root, "seq 1000000", output=100)
    assert said.startswith("1\n2\n") and said.endswith("\n1000000\n") and "[6,888,796 bytes left out]" in said


async def test_no_process_outlives_its_command(bubblewrap, root):
    await sh(root, HOLD)
    await eventually(lambda: released(root))


@pytest.mark.parametrize("force", [False, True])
async def test_a_cancel_ends_the_command(bubblewrap, root, force):
    async with connect(Shell(root)) as rt:
        run = await rt.start("a", f"{HOLD}; sleep 600")
        await eventually((root / "began").exists)
        assert not released(root)
        await run.cancel(force=force)
        await eventually(lambda: released(root), 20)


@pytest.mark.parametrize("broken", [False, True], ids=["absent", "broken"])
async def test_with_no_sandbox_it_refuses_to_start_unless_told_to(root, tmp_path, monkeypatch, broken):
    monkeypatch.setenv("PATH", str(tmp_path))
    if broken:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    cause = "no namespaces" if broken else "install bubblewrap"
    with pytest.raises(ConfigError, match=f"{cause}.*sandbox=False"):
        await sh(root, "echo ran")
    assert await sh(root, "echo ran", sandbox=False) == "ran\n"


@pytest.mark.slow
def test_the_coding_agent_mends_its_project(bubblewrap, tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples/coding_agent.py"]
    said = subprocess.check_output(
        command, cwd=tmp_path, env={**os.environ, "MODEL": ""}, text=True, timeout=100
    )
    assert "-    return cents - percent\n+    return cents * (100 - percent) // 100\n" in said
    assert said.endswith("The check passes now.\n")


async def test_a_command_that_is_not_text_is_refused_with_the_reason(root):
    assert "lone surrogate. Remove it" in await sh(root, "echo \ud800", sandbox=False)


async def test_the_applications_database_and_env_file_are_hidden(root, bubblewrap, monkeypatch):
    (root / "a/app/.perdure").mkdir(parents=True)
    for name, text in {".perdure/db": "hunter2", ".env": "PASSWORD_OF_APP=hunter2", "notes": "open"}.items():
        (root / "a/app" / name).write_text(text)
    monkeypatch.chdir(root / "a/app")
    said = await sh(root, "cd a/app; cat .env .perdure/db notes; touch new; cd ../..; mv a b")
    assert "open" in said and "hunter2" not in said and (root / "a/app/new").exists()
