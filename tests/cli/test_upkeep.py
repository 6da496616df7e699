import socket
import sqlite3
from contextlib import closing

import asyncpg
import pytest

import perdure
from tests.cli import shop
from tests.support.services import new_database


@pytest.fixture
def url(shell, database):
    shell.env.update({f"PERDURE_{name.upper()}": value for name, value in database.items()})
    return database["url"]


async def test_migrate_checks_prints_and_applies(shell, url):
    assert "needs 1 migration" in (await shell("migrate", "--check", code=1)).out
    with pytest.raises(perdure.ConfigError, match="Run: perdure migrate"):
        async with perdure.connect(url, settings={"migrate": False}):
            pass
    assert (await shell("migrate")).out == "Applied 1 migration.\n"
    assert "up to date" in (await shell("migrate", "--check")).out


async def test_the_printed_sql_is_all_that_an_operator_must_run(shell, url):
    script = (await shell("migrate", "--sql")).out
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
            db.executescript(script)
    else:
        connection = await asyncpg.connect(url)
        await connection.execute(script)
        await connection.close()
    async with perdure.connect(url, agents=[shop.echo], settings={"migrate": False}) as rt:
        assert (await (await rt.start(shop.echo, "hi")).wait()).status == "completed"


async def test_prune_erases_only_what_is_old_enough(shell, rt):
    await rt.run(shop.echo, "hi")
    assert "such as 30d" in (await shell("prune", "--older-than", "30", code=2)).err
    assert (await shell("prune", "--older-than", "1h", "--json")).json == {"threads": 0}
    assert (await shell("prune", "--older-than", "0s")).out == "Erased 1 thread of tenant default.\n"
    assert await rt.runs() == []


async def test_doctor_lists_workers_and_names_the_runs_that_none_can_take(shell, url):
    async with perdure.connect(url, agents=[shop.echo]), perdure.connect(url, worker=False) as client:
        healthy = await shell("doctor", "shop.py:echo")
        assert "has echo" in healthy.out and "up to date" in healthy.out
        await client.tenant("acme").start("retired", "hi", id="lost-1")
        sick = await shell("doctor", "--json", code=1)
    (problem,) = [each["detail"] for each in sick.json if each["level"] == "problem"]
    assert "lost-1 (tenant acme)" in problem and "the agent retired" in problem


async def test_doctor_finds_a_missing_key_and_a_dead_redis_and_shows_no_secret(shell, rt, tmp_path):
    (tmp_path / "app.py").write_text(
        "import perdure\nagent = perdure.Agent('a', model='anthropic:claude-haiku-4-5')"
    )
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        shell.env["PERDURE_REDIS"] = f"redis://:hunter2@127.0.0.1:{unused.getsockname()[1]}"
        shell.env.update(OPENAI_API_KEY="sk-hunter2", ANTHROPIC_API_KEY="", ANTHROPIC_AUTH_TOKEN="")
        done = await shell("doctor", "app.py", "--json", code=1)
    assert [each["check"] for each in done.json if each["level"] == "problem"] == ["redis", "agent"]
    assert "present: OPENAI_API_KEY" in done.out and "hunter2" not in done.out + done.err


async def test_the_demo_works_on_postgresql(shell, postgres_url):
    async with new_database(postgres_url) as url:
        assert "SIGKILL" in (await shell("demo", "--url", url)).out
