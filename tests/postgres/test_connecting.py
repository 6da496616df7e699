import asyncio
import gc
import traceback
from urllib.parse import quote

import pytest

import perdure
from perdure import ConfigError, Unavailable
from tests.engine.test_threads import parrot
from tests.support.services import Postgres
from tests.support.waiting import eventually

PASSWORD = "p@ss/w:rd#1 +é?"


@pytest.fixture(scope="module")
def server():
    with Postgres(
        password=PASSWORD, synchronous_commit="off", default_transaction_isolation="serializable"
    ) as server:
        yield server


pytestmark = pytest.mark.xdist_group("connecting")


@pytest.mark.parametrize(
    "form",
    [
        "postgres://postgres:{password}@127.0.0.1:{port}/postgres",
        "postgresql+asyncpg://postgres:{password}@127.0.0.1:{port}/postgres?ssl=false",
        "postgresql+psycopg://postgres:{password}@127.0.0.1:{port}/postgres?sslmode=prefer&channel_binding=prefer",
        " postgresql://postgres:{password}@127.0.0.1:{port}/postgres?pgbouncer=false&connect_timeout=5&schema=public\n",
        "postgresql://postgres:{password}@/postgres?host={sockets}&port={port}",
        "postgresql://postgres:{password}@/postgres?hostaddr=127.0.0.1&port={port}",
        "postgresql://postgres:{password}@localhost:{port}/postgres?hostaddr=127.0.0.1&sslsni=1&client_encoding=LATIN1",
        "postgresql://postgres:{password}@{quoted_sockets}:{port}/postgres",
        "postgresql://127.0.0.1:{port}/postgres?user=postgres&password={password}&options=-c%20search_path%3Dnowhere",
    ],
)
async def test_urls_work_as_hosts_hand_them_out(server, form):
    sockets = str(server.socket_dir)
    url = form.format(
        password=quote(PASSWORD, ""), port=server.port, sockets=sockets, quoted_sockets=quote(sockets, "")
    )
    async with perdure.connect(url, agents=[parrot]) as rt:
        assert await rt.run(parrot, "hi") == "hi"


@pytest.mark.parametrize(
    ("form", "error", "message"),
    [
        ("postgres://postgres:hunter2@127.0.0.1:{port}/postgres", ConfigError, "refused the login"),
        ("postgres://postgres:hunter2/hunter2@127.0.0.1:{port}/postgres", ConfigError, "percent-encode"),
        ("postgres://postgres:hunter2#hunter2@127.0.0.1:{port}/postgres", ConfigError, "percent-encode"),
        ("postgres://postgres:12?hunter2@127.0.0.1:{port}/postgres", ConfigError, "percent-encode"),
        ("postgres://postgres:hunter2@hunter2@127.0.0.1:{port}/postgres", ConfigError, "refused the login"),
        ("postgres://postgres:hunter2@127.0.0.1:{port}/postgres?sslmode=sometimes", ConfigError, "sslmode"),
        ("postgres://postgres:hunter2@127.0.0.1:{port}/postgres?sslmode=require", ConfigError, "sslmode="),
        ("postgres://postgres:hunter2@/postgres?host={nowhere}", Unavailable, "Check that the server is up"),
        ("postgres://postgres:{password}@127.0.0.1:{port}/missing", ConfigError, 'CREATE DATABASE "missing"'),
        ("postgres://127.0.0.1:{port}?a=hunter2@127.0.0.1/postgres", ConfigError, "percent-encode"),
        ("postgres://127.0.0.1:{port}/x?a=hunter2@127.0.0.1/postgres", ConfigError, "percent-encode"),
        ("postgres://127.0.0.1:{port}/postgres?user=a@b&password=hunter2@", ConfigError, "refused the login"),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(server, tmp_path, form, error, message):
    url = form.format(password=quote(PASSWORD, ""), port=server.port, nowhere=tmp_path)
    with pytest.raises(error, match=message) as raised:
        async with perdure.connect(url):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
async def test_commits_are_synced_even_on_a_server_that_does_not_by_default(server):
    async with perdure.connect(server.url, worker=False) as rt:
        runs = [await rt.start("nobody", "hi") for _ in range(5)]
        await asyncio.to_thread(server.restart)
        assert [(await run.state()).status for run in runs] == ["queued"] * 5


async def test_many_that_boot_at_once_migrate_once(url, sql):
    async def boot():
        async with perdure.connect(url, agents=[parrot]) as rt:
            return await rt.run(parrot, "hi")

    assert await asyncio.gather(*(boot() for _ in range(8))) == ["hi"] * 8
    assert [row["version"] for row in await sql.fetch("SELECT * FROM perdure.meta")] == [2]
    assert await sql.fetchval("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 0


async def test_a_database_that_publishes_all_its_tables_can_be_used(url, sql):
    await sql.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    async with perdure.connect(url, agents=[parrot]) as rt:
        assert await rt.run(parrot, "hi") == "hi"


async def test_a_migration_that_fails_leaves_nothing(url, sql):
    await sql.execute("CREATE SCHEMA perdure; CREATE FUNCTION perdure.sync() RETURNS int RETURN 1")
    with pytest.raises(Exception, match="sync"):
        async with perdure.connect(url):
            pass
    assert await sql.fetchval("SELECT to_regclass('perdure.runs')") is None


async def test_a_schema_that_is_newer_or_not_ours_is_refused(url, sql):
    async with perdure.connect(url):
        pass
    for change, message in [
        ("UPDATE perdure.meta SET version = 99", "newer Perdure"),
        ("DROP TABLE perdure.meta", "not ours"),
    ]:
        await sql.execute(change)
        with pytest.raises(ConfigError, match=message):
            async with perdure.connect(url):
                pass


async def test_connections_that_the_server_ended_or_that_sat_idle_are_replaced(url, sql, monkeypatch):
    ours = (
        "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE '%perdure.commit_batch($%'"
    )
    ours += " AND pid <> pg_backend_pid()"
    async with perdure.connect(url, worker=False) as rt:
        await rt.start("a")
        assert await sql.fetchval(f"SELECT pg_terminate_backend(pid, 5000) {ours}")
        await rt.start("a")
        before = await sql.fetchval(f"SELECT pid {ours}")
        monkeypatch.setattr("perdure.infrastructure.postgres.database.KEPT_SECONDS", 0)
        await rt.start("a")
        assert await sql.fetchval(f"SELECT pid {ours} AND pid <> $1", before)
        assert len(await rt.runs()) == 3


@pytest.mark.slow
async def test_a_cancel_just_as_the_socket_opens_logs_nothing_and_leaves_no_connection(
    url, sql, monkeypatch, own_log
):
    loop = asyncio.get_running_loop()
    create_connection = loop.create_connection

    async def cancelling(protocol, *address):
        monkeypatch.setattr(loop, "create_connection", create_connection)
        return await create_connection(lambda: opening.cancel() and protocol(), *address)

    async def all_closed():
        return await sql.fetchval(
            "SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = current_database() "
            "AND application_name = 'perdure'"
        )

    async def use():
        async with perdure.connect(url):
            pass

    monkeypatch.setattr(loop, "create_connection", cancelling)
    opening = asyncio.create_task(use())
    await asyncio.wait([opening])
    assert opening.cancelled()
    opening = None  # its traceback holds the driver's future
    await eventually(all_closed)
    gc.collect()
    assert own_log.messages == []


async def test_no_option_of_libpq_is_sent_to_the_server_as_a_setting(server, caplog):
    from psycopg import pq

    obeyed = {
        *("service", "user", "password", "passfile", "dbname", "host", "port", "options", "application_name"),
        *("sslmode", "sslnegotiation", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl"),
        *(
            "ssl_min_protocol_version",
            "ssl_max_protocol_version",
            "krbsrvname",
            "gsslib",
            "target_session_attrs",
        ),
    }
    others = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} - obeyed
    query = "&".join(f"{name}=127.0.0.1" for name in others)
    url = f"postgresql://postgres:{quote(PASSWORD, '')}@127.0.0.1:{server.port}/postgres?{query}"
    async with perdure.connect(url, agents=[parrot]) as rt:
        assert await rt.run(parrot, "hi") == "hi"
    assert "require_auth is ignored" in caplog.text
