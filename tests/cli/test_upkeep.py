import re
import secrets
import socket
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import asyncpg
import pytest

import perdure
from perdure.infrastructure import backends
from tests.cli import shop
from tests.support.services import new_database


@pytest.fixture
def url(shell, database):
    shell.env.update({f"PERDURE_{name.upper()}": value for name, value in database.items()})
    return database["url"]


async def test_migrate_checks_prints_and_applies(shell, url):
    assert "needs 2 migrations" in (await shell("migrate", "--check", code=1)).out
    with pytest.raises(perdure.ConfigError, match="Run: perdure migrate"):
        async with perdure.connect(url, settings={"migrate": False}):
            pass
    assert (await shell("migrate")).out == "Applied 2 migrations.\n"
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


@pytest.mark.slow
async def test_forget_erases_one_person_of_one_tenant(shell, rt):
    for tenant, caller in [("default", "ann"), ("default", "bob"), ("acme", "ann")]:
        await rt.tenant(tenant).run(shop.echo, "hi", thread=caller, caller=perdure.Caller(caller))
    assert (await shell("forget", "ann")).out == "Erased ann from tenant default, with 1 thread.\n"
    assert [run.thread for run in await rt.runs()] == ["bob"]
    again = await shell("forget", "ann")
    assert "has no thread of ann" in again.out and "--tenant" in again.err
    assert "Tenant acme still has runs" in again.err and "perdure forget ann --tenant acme" in again.err
    assert (await shell("forget", "ann", "--tenant", "acme", "--json")).json == {"threads": 1}
    assert "not one person" in (await shell("forget", "owner", code=2)).err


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


@pytest.mark.slow
async def test_the_demo_works_on_postgresql(shell, postgres_url):
    async with new_database(postgres_url) as url:
        assert "SIGKILL" in (await shell("demo", "--url", url)).out


@pytest.fixture
async def limited(postgres_url):
    """An empty database's URL, a superuser's connection to it, and its URL for a role with no grants."""
    role = f"Perdure-{secrets.token_hex(8)}"
    async with new_database(postgres_url) as url:
        admin, parts = await asyncpg.connect(url), urlsplit(url)
        await admin.execute(f"""CREATE ROLE "{role}" LOGIN PASSWORD 'hunter2'""")
        try:
            hosts = parts.netloc.rpartition("@")[2]
            yield url, admin, parts._replace(netloc=f"{role}:hunter2@{hosts}").geturl()
        finally:
            await admin.execute(f'DROP OWNED BY "{role}" CASCADE; DROP ROLE "{role}"')
            await admin.close()


async def work(url):
    async with perdure.connect(url, worker=False) as rt:
        await rt.start("nobody", "hi")


@pytest.mark.parametrize("adviser", ["doctor", "error"])
@pytest.mark.parametrize(
    ("migrated", "setup", "grant"),
    [
        (False, "SELECT", "CREATE ON DATABASE"),
        (False, "CREATE SCHEMA perdure", "USAGE, CREATE ON SCHEMA"),
        (True, "SELECT", "USAGE ON SCHEMA"),
        (
            True,
            "GRANT USAGE ON SCHEMA perdure TO PUBLIC; GRANT SELECT ON {tables} TO PUBLIC",
            "SELECT, INSERT",
        ),
        (True, "{all}; REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA perdure FROM PUBLIC", "EXECUTE"),
        (True, "{all}; REVOKE CONNECT ON DATABASE {name} FROM PUBLIC", "CONNECT"),
    ],
)
@pytest.mark.slow
async def test_the_advised_grants_are_all_that_a_role_lacks(shell, limited, adviser, migrated, setup, grant):
    url, admin, own_url = limited
    if migrated:
        async with perdure.connect(url, worker=False):
            pass
    tables = "ALL TABLES IN SCHEMA perdure"
    everything = f"GRANT USAGE ON SCHEMA perdure TO PUBLIC; GRANT ALL ON {tables} TO PUBLIC"
    await admin.execute(setup.format(tables=tables, all=everything, name=urlsplit(url).path[1:]))
    if adviser == "doctor":
        done = await shell("doctor", "--url", own_url, "--json", code=1)
        (advice,) = [each["detail"] for each in done.json if each["level"] == "problem"]
    else:
        with pytest.raises(perdure.ConfigError) as raised:
            await work(own_url)
        advice = str(raised.value)
    statements = re.findall("GRANT .*?;", advice)
    assert statements[0].startswith(f"GRANT {grant}") and "hunter2" not in advice
    await admin.execute("".join(statements))
    await work(own_url)
    assert await backends.pending_sql(backends.Settings(url=own_url), check_role=True) == []


async def test_doctor_checks_redis_whatever_the_state_of_the_database(shell, database, tmp_path):
    shell.env.update(PERDURE_URL=database["url"], PERDURE_REDIS=f"unix://{tmp_path}/none")
    done = await shell("doctor", "--json", code=1)
    assert [each["check"] for each in done.json if each["level"] == "problem"] == ["redis"]
    await shell("migrate", "--check", code=1)


async def test_a_wrong_redis_url_costs_doctor_no_other_check(shell, rt):
    shell.env["PERDURE_REDIS"] = "nonsense://"
    done = await shell("doctor", "--json", code=1)
    assert [each["check"] for each in done.json if each["level"] == "problem"] == ["redis"]
    assert "worker" in [each["check"] for each in done.json if each["level"] == "ok"]


async def test_a_missing_extra_says_which_url_needs_it(monkeypatch, tmp_path):
    monkeypatch.setattr("perdure.infrastructure.extras.installed", lambda extra: False)
    for url, server in [
        (f"postgresql:///x?host={tmp_path}", "PostgreSQL"),
        (f"sqlite:///{tmp_path}/a", "Redis"),
    ]:
        with pytest.raises(perdure.ConfigError, match=f"The {server} URL needs"):
            async with perdure.connect(url, redis=f"unix://{tmp_path}/none"):
                pass


async def test_doctor_and_show_say_what_runs_without_a_worker_wait_for(shell):
    async with shell.connect(shop.mailer) as rt:
        assert (await (await rt.start(shop.mailer, "hi", id="doubted")).wait()).status == "blocked"
    async with shell.connect() as rt:
        await rt.start("retired", "hi", id="lost")
    done = await shell("doctor", "--json", code=1)
    doubted, lost, blocked = [each["detail"] for each in done.json if each["level"] == "problem"]
    assert "take doubted" in doubted and "take lost" in lost and "Blocked (doubt): doubted." in blocked
    assert "queued: waiting for a worker that has the agent retired" in (await shell("show", "lost")).out
