"""What a user gets who installs Perdure: its files, its dependencies, and imports that work on any system."""

import ast
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.fleet import ROOT
from tests.support.missing import missing

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
BROUGHT_BY_THE_CALLER = {"psycopg", "psycopg2", "pytest", "sqlalchemy"}
"""Imported only for a caller who passes that library's connection, or who runs the conformance tests."""


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def closure(requirements, extra=""):
    """The distributions that installing these brings."""
    found = set()
    for each in map(Requirement, requirements):
        if not each.marker or each.marker.evaluate({"extra": extra}):
            found.add(canonicalize_name(each.name))
            for wanted in each.extras or [""]:
                needs = EXTRAS[wanted] if each.name == "perdure" else metadata.requires(each.name)
                found |= closure(needs or [], wanted)
    return found


@pytest.fixture(scope="module")
def providers():
    """For each top-level module, the distributions that have it."""
    installed = metadata.packages_distributions()
    return {module: set(map(canonicalize_name, names)) for module, names in installed.items()}


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_holds_the_tracked_files_and_no_others(tmp_path):
    if not (ROOT / ".git").exists():
        missing("Only a git clone knows which files are tracked.")
    listed = subprocess.check_output(["git", "ls-files", "perdure"], cwd=ROOT, text=True)
    tracked = set(listed.splitlines())

    python("-m", "hatchling", "build", "--target", "sdist", "--directory", tmp_path)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        files = {each.name.partition("/")[2]: sdist.extractfile(each).read() for each in sdist}
    assert files.keys() == tracked | {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)

    python("-m", "hatchling", "build", "--target", "wheel", cwd=tmp_path)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        names, info = set(wheel.namelist()), f"perdure-{PROJECT['version']}.dist-info/"
    assert {name for name in names if not name.startswith(info)} == tracked
    assert {"perdure/py.typed", f"{info}licenses/LICENSE"} <= names


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.slow
def test_no_module_needs_more_than_one_extra_brings(providers):
    base = closure(PROJECT["dependencies"])
    installs = [base | closure(needs) for extra, needs in EXTRAS.items() if extra != "all"]
    assert base | closure(EXTRAS["all"]) == set().union(*installs)
    for path in (ROOT / "perdure").rglob("*.py"):
        modules = set(imported_by(path)) - sys.stdlib_module_names - BROUGHT_BY_THE_CALLER - {"perdure"}
        assert any(all(providers[each] & install for each in modules) for install in installs), path


_BARE = """
import sys
sys.modules.update(dict.fromkeys(set(sys.argv[1:]) - sys.modules.keys()))
from perdure import *
from perdure.capabilities import *
from perdure.serving.cli import main

sys.argv[1:] = "run", "app.py", "ping"
main()
"""
_APP = """
from perdure import Agent
from perdure.testing import ScriptedModel

agent = Agent("agent", model=ScriptedModel(["pong"]))
"""


@pytest.mark.usefixtures("cached_bytecode")
def test_the_command_line_runs_an_agent_with_no_extra(providers, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    base = closure(PROJECT["dependencies"]) | {"perdure"}
    absent = {module for module, names in providers.items() if not names & base}
    assert {"fastapi", "numpy"} <= absent
    (tmp_path / "app.py").write_text(_APP)
    assert "pong" in python("-c", _BARE, *absent, cwd=tmp_path)


@pytest.mark.usefixtures("cached_bytecode")
@pytest.mark.slow
def test_every_module_imports_on_macos_and_windows():
    assert python("-m", "tests.support.elsewhere", "darwin", "win32").splitlines() == []
