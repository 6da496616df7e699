import re
import tomllib
from pathlib import Path

import pytest

from perdure.serving.cli.doctor_checks import examine
from tests.capabilities.test_shell import bubblewrap  # noqa: F401


async def checks(shell):
    return {each["check"]: each for each in (await shell("doctor", "--json")).json}


async def test_doctor_knows_every_extra_and_tries_the_sandbox(shell, bubblewrap):  # noqa: F811
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    found = await checks(shell)
    assert set(project["optional-dependencies"]) - set(re.findall(r"[\w-]+", found["extras"]["detail"])) == {
        "all"
    }
    assert found["sandbox"]["level"] == "ok"


async def test_doctor_notes_a_sandbox_that_is_absent_or_is_denied_its_namespaces(shell, tmp_path):
    shell.env["PATH"] = str(tmp_path)
    assert "install bubblewrap" in (await checks(shell))["sandbox"]["detail"]
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permission; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert "does not work here: No permission" in (await checks(shell))["sandbox"]["detail"]


async def test_doctor_checks_the_declared_agents_when_none_is_named(shell):
    await shell("init", "--model", "anthropic:claude-sonnet-5-5")
    [problem] = [
        each for each in (await shell("doctor", "--json", code=1)).json if each["level"] == "problem"
    ]
    assert "Set ANTHROPIC_API_KEY in .env" in problem["detail"]


@pytest.mark.parametrize(("version", "has_bug"), [((3, 51, 2), True), ((3, 44, 6), False)])
def test_doctor_names_a_sqlite_with_the_wal_reset_bug(shell, monkeypatch, version, has_bug):
    monkeypatch.setattr("sqlite3.sqlite_version_info", version)
    findings = examine("sqlite:///agents.db", "default", [])
    assert any("WAL-reset bug" in each.detail for each in findings) == has_bug


def test_doctor_notes_a_limit_for_a_model_that_no_agent_names(shell):
    (shell.folder / "perdure.toml").write_text(
        'agents.helper.model = "ollama:qwen3"\n'
        'limits.models."ollama:qwen3".requests_per_minute = 5\n'
        'limits.models."ollama:qwne3".tokens_per_minute = 5\n'
    )
    [note] = [each.detail for each in examine("memory://", "default", []) if each.check == "limits"]
    assert note.endswith('limits.models."ollama:qwne3". Did you mean ollama:qwen3?')
