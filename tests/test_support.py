"""The parts of the test support that could do nothing and still let other tests pass."""

import asyncio
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import asyncpg
import pytest
import redis

from tests.support import services
from tests.support.missing import missing
from tests.support.proxy import Proxy
from tests.support.services import PgBouncer, Postgres, Redis, new_database
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def postgres():
    with Postgres(password="p@ss/'\"word") as server:
        yield server


@pytest.fixture
def proxy():
    with Redis() as server, Proxy(server.url) as proxy:
        yield proxy


def dial(proxy):
    return socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port), 30)


@pytest.mark.slow
async def test_cut_after_loses_the_reply_to_a_write_that_committed(postgres):
    async with new_database(postgres.url) as url:
        direct = await asyncpg.connect(url)
        await direct.execute("CREATE TABLE notes (note text)")
        with Proxy(url) as proxy:
            proxy.cut_after(b"doomed", times=2)
            for _ in range(2):
                connection = await asyncpg.connect(proxy.url)
                await connection.execute("INSERT INTO notes VALUES ($1)", "spared")
                with pytest.raises(asyncpg.ConnectionDoesNotExistError):
                    await connection.execute("INSERT INTO notes VALUES ($1)", "doomed")
            connection = await asyncpg.connect(proxy.url)
            await connection.execute("INSERT INTO notes VALUES ($1)", "doomed")
            await connection.close()
        assert proxy.cuts == 2
        assert await direct.fetchval("SELECT count(*) FROM notes WHERE note = 'doomed'") == 3
        await direct.close()


def test_cut_after_sees_a_marker_split_between_reads(proxy):
    proxy.cut_after(b"doomed")
    with dial(proxy) as client:
        client.sendall(b"PING\r\nECHO doo")
        assert client.recv(100) == b"+PONG\r\n"
        client.sendall(b"med\r\n")
        assert client.recv(100) == b""
    assert proxy.cuts == 1


def test_a_black_proxy_holds_data_until_it_comes_back_and_a_cut_closes(proxy):
    with dial(proxy) as old:
        old.sendall(b"PING\r\n")
        assert old.recv(100) == b"+PONG\r\n"
        proxy.go_black()
        with dial(proxy) as new:
            for client in (old, new):
                client.sendall(b"PING\r\n")
                client.settimeout(0.1)
                with pytest.raises(TimeoutError):
                    client.recv(100)
                client.settimeout(30)
            proxy.come_back()
            assert old.recv(100) == new.recv(100) == b"+PONG\r\n"
            proxy.cut()
            assert old.recv(100) == new.recv(100) == b""
    assert proxy.cuts == 2


@pytest.mark.slow
async def test_a_restart_is_a_crash_that_keeps_commits(postgres):
    async with new_database(postgres.url) as url:
        before = await asyncpg.connect(url)
        await before.execute("CREATE TABLE kept AS SELECT 1")
        postgres.restart()
        assert "automatic recovery in progress" in postgres.log()
        await eventually(before.is_closed)
        after = await asyncpg.connect(url)
        assert await after.fetchval("TABLE kept") == 1
    await eventually(after.is_closed)
    with pytest.raises(asyncpg.InvalidCatalogNameError):
        await asyncpg.connect(url)


@pytest.mark.slow
async def test_a_password_is_really_required(postgres):
    for host in ("127.0.0.1", str(postgres.socket_dir)):
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(host=host, port=postgres.port, user="postgres", password="wrong")


@pytest.mark.slow
async def test_pgbouncer_lends_a_server_connection_for_one_transaction(postgres):
    with PgBouncer(postgres.url, default_pool_size=1) as bouncer:
        clients = [await asyncpg.connect(bouncer.url) for _ in range(2)]
        await clients[0].execute("CREATE TEMPORARY TABLE shared ()")
        await clients[1].execute("DROP TABLE shared")
        await asyncio.gather(*(client.close() for client in clients))


def test_redis_can_be_flushed_and_stopped():
    with Redis() as server, redis.Redis.from_url(server.url) as client:
        client.set("key", 1)
        server.flush()
        assert not client.exists("key")
        server.stop()
        with pytest.raises(redis.ConnectionError):
            client.ping()
        server.start()
        assert client.ping()


OWNER = """
import signal
from tests.support.servers import Postgres

with Postgres() as server:
    print(server.socket_dir, flush=True)
    signal.pause()
"""


@pytest.mark.usefixtures("postgres")  # To skip where there is none.
@pytest.mark.slow
async def test_a_killed_owner_leaves_no_server_and_no_folder():
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, process_group=0
    ) as owner:
        try:
            folder = Path(owner.stdout.readline().decode().strip())
            server = int((folder / "data" / "postmaster.pid").read_text().split()[0])
        finally:
            os.killpg(owner.pid, signal.SIGKILL)
    await eventually(lambda: not folder.exists())
    with pytest.raises(ProcessLookupError):
        os.kill(server, 0)


class Engine(BaseHTTPRequestHandler):
    """As much of a Docker engine as it takes to answer."""

    def do_GET(self):
        body = b"OK" if self.path.endswith("/_ping") else json.dumps({"ApiVersion": "1.47"}).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *message):
        pass


@pytest.mark.parametrize("name", ["postgres", "redis"])
def test_the_environment_comes_before_docker_and_docker_before_conda(name, monkeypatch):
    def source():
        with getattr(services, f"{name}_service")() as url:
            return url

    variable = f"PERDURE_TEST_{name.upper()}_URL"
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(services, f"_{name}_container", lambda: nullcontext("docker"))
    monkeypatch.setattr(services, name.title(), lambda: nullcontext(SimpleNamespace(url="conda")))
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket.
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/engine")
        assert source() == "conda"
        with socketserver.UnixStreamServer(f"{folder}/engine", Engine) as engine:
            threading.Thread(target=engine.serve_forever, args=[0.01]).start()
            try:
                assert source() == "docker"
                monkeypatch.setenv(variable, "given")
                assert source() == "given"
            finally:
                engine.shutdown()


@pytest.mark.parametrize(("value", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_a_missing_program_skips_unless_all_tests_must_run(value, outcome, monkeypatch):
    monkeypatch.setenv("PERDURE_TEST_ALL", value)
    # Catch both, or a wrong skip would skip this test too.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        missing("no such program")
    assert raised.type is outcome
