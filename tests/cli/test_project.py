"""Every folder of a project leads to the same database."""

import os
from pathlib import Path

import pytest

import perdure
from perdure import ConfigError
from perdure.infrastructure.config.settings import load
from perdure.infrastructure.in_memory import InMemoryBackend


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Writes files, where a name that ends in / is a folder, and moves into app/jobs."""

    def lay_out(files):
        for name, text in {"app/jobs/": "", **files}.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith("/"):
                path.mkdir(exist_ok=True)
            else:
                path.write_text(text)
        monkeypatch.chdir(tmp_path / "app/jobs")

    return lay_out


@pytest.mark.parametrize(
    ("files", "database"),
    [
        ({}, "app/jobs/.perdure/perdure.db"),
        ({"pyproject.toml": ""}, ".perdure/perdure.db"),
        ({"perdure.toml": ""}, ".perdure/perdure.db"),
        ({".perdure/": ""}, ".perdure/perdure.db"),
        ({"pyproject.toml": "", "app/.perdure/": ""}, "app/.perdure/perdure.db"),
        ({".env": "OTHER=1"}, "app/jobs/.perdure/perdure.db"),
        ({"perdure.toml": "url = 'sqlite:///data/a.db'"}, "data/a.db"),
        ({"perdure.toml": "url = '${DB}'", ".env": "DB=sqlite:///a.db"}, "a.db"),
        ({"perdure.toml": "profiles.p.url = 'sqlite:///p.db'", ".env": "PERDURE_PROFILE=p"}, "p.db"),
        ({".env": "PERDURE_URL=sqlite:///a.db"}, "a.db"),
        ({"pyproject.toml": "", ".env": "PERDURE_URL=sqlite:///a.db", "app/jobs/.env": "KEY=1"}, "a.db"),
        ({"pyproject.toml": "", ".env": "PERDURE_URL=sqlite:///a.db", "app/.env": "PERDURE_URL="}, "a.db"),
        ({"pyproject.toml": "", ".env": "N=b", "app/.env": "PERDURE_URL=sqlite:///${N}.db"}, "app/b.db"),
    ],
)
async def test_which_database_a_subfolder_gets(lay_out, tmp_path, files, database):
    lay_out(files)
    async with perdure.connect(worker=False):
        assert list(tmp_path.rglob("*.db")) == [tmp_path / database]


def test_a_path_starts_where_it_was_written(lay_out, tmp_path, monkeypatch):
    lay_out({"perdure.toml": "artifacts = 'blobs'\nurl = 'sqlite:////srv/a.db'"})
    assert (load().artifacts.resolve(), load().url) == (tmp_path / "blobs", "sqlite:////srv/a.db")
    assert load(url="sqlite:///here.db").url == "sqlite:///here.db"
    monkeypatch.setenv("PERDURE_URL", "sqlite:///here.db")
    assert load().url == "sqlite:///here.db"


def test_a_mistake_names_the_file_that_has_it(lay_out):
    lay_out({"perdure.toml": "lase = 1"})
    with pytest.raises(ConfigError, match=r"\.\./\.\./perdure.toml \(line 1\)"):
        load()


def test_a_shared_folder_above_is_no_project(lay_out, tmp_path):
    lay_out({"perdure.toml": "lease = 99"})
    assert load().lease == 99
    tmp_path.chmod(0o1777)
    assert load().lease == 8


async def test_a_new_database_inside_another_project_is_announced(lay_out, tmp_path, caplog):
    lay_out({"perdure.toml": "", "app/pyproject.toml": ""})
    async with perdure.connect(worker=False):
        assert f"is a new database, apart from that of {tmp_path}," in caplog.text


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.symlink_to("unmounted"),
        lambda path: path.symlink_to(path.name),
        lambda path: path.write_text("#" * 2**21),
        lambda path: path.write_bytes(b"A=1\n" * 200 + "PERDURE_URL=sqlite:///a.db".encode("utf-16-le")),
    ],
    ids=["link to nothing", "loop", "too large", "two encodings"],
)
async def test_an_unreadable_env_file_is_an_error_unless_a_url_is_given(
    lay_out, tmp_path, monkeypatch, spoil
):
    lay_out({"perdure.toml": "url = 'sqlite:///outranked.db'"})
    spoil(tmp_path / ".env")
    with pytest.raises(ConfigError, match=r"\.\./\.\./\.env .* give a URL"):
        async with perdure.connect():
            pass
    assert not list(tmp_path.rglob("*.db"))
    for url in ("memory://", InMemoryBackend()):
        async with perdure.connect(url) as rt:
            assert await rt.runs() == []
    monkeypatch.setenv("PERDURE_URL", "memory://")
    assert load().url == "memory://"


async def test_a_command_needs_a_url_to_do_without_its_env_file(shell):
    os.symlink("unmounted", ".env")
    assert ".env cannot be read" in (await shell("run", "shop.py:echo", "hi", code=2)).err
    assert not Path(".perdure").exists()
    await shell("run", "shop.py:echo", "hi", "--url", "sqlite:///a.db")


TEAM = """
[agents.clerk]
model = "ollama:none"
tools = ["tools.py:look"]
augments.knowledge = { path = "notes" }
augments.files = { root = "ROOT" }
"""
TOOLS = "def look() -> str:\n    return ''\n"


@pytest.mark.slow
async def test_commands_in_a_subfolder_use_the_projects_database(shell, lay_out, tmp_path):
    Path(".env").write_text("PERDURE_URL=sqlite:///real.db")
    await shell("run", "shop.py:echo", "hi", "--id", "first")
    lay_out({"pyproject.toml": ""})
    shell.folder = Path.cwd()
    assert "first" in (await shell("runs")).out
    found = {each["check"]: each["detail"] for each in (await shell("doctor", "--json")).json}
    assert (found["project"], found["database"]) == (str(tmp_path), f"{tmp_path}/real.db answers")


async def test_a_declared_agents_paths_start_at_its_file(shell, lay_out, tmp_path):
    files = {"tools.py": TOOLS, "notes/a.md": "A", "work/": "", ".env": "KEY=1"}
    lay_out({"perdure.toml": TEAM.replace("ROOT", "work"), **files})
    shell.folder = Path.cwd()
    assert "clerk uses ollama:none" in (await shell("doctor")).out
