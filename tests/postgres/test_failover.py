"""Read-only nodes, several hosts, poolers' errors, and dropped connections."""

import asyncio
import socket
import struct
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import asyncpg
import pytest

import perdure
from perdure import ConfigError, Context, Unavailable, tool, workflow
from perdure.infrastructure.postgres.database import Database
from tests.support.proxy import rerouted
from tests.support.servers import PgBouncer, Postgres, Redis, Standby
from tests.support.waiting import eventually, logged

OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'perdure'"


@workflow
async def echo(ctx: Context, text: str) -> str:
    return text


class Forwarder:
    """Stands for a name or a pooler. It leads to `port`, or answers with `refusal`: a code and a message."""

    def __init__(self, port):
        self.port = port
        self.refusal = None
        self.refused = 0
        self._clients = []

    def cut(self):
        for client in self._clients:
            client.close()

    async def accept(self, reader, writer):
        self._clients.append(writer)
        if self.refusal:
            self.refused += 1
            await reader.read(1000)
            fields = "SFATAL\0VFATAL\0C{}\0M{}\0\0".format(*self.refusal).encode()
            writer.write(b"E" + struct.pack(">I", len(fields) + 4) + fields)
            writer.close()
        else:
            replies, server = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(self._pipe(reader, server), self._pipe(replies, writer))

    async def _pipe(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()


@asynccontextmanager
async def forwarded(url):
    forwarder = Forwarder(urlsplit(url).port)
    async with await asyncio.start_server(forwarder.accept, "127.0.0.1", 0) as server:
        forwarder.url = rerouted(url, server.sockets[0].getsockname()[1]) + "?sslmode=disable"
        try:
            yield forwarder
        finally:
            forwarder.cut()


async def ask(url, sql):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(sql)
    finally:
        connection.terminate()


@pytest.mark.slow
async def test_runs_go_on_when_the_second_host_is_promoted(caplog):
    with Postgres() as old, Standby(old) as new:
        async with forwarded(old.url) as name, perdure.connect(name.url, agents=[echo]) as rt:
            name.port = new.port  # as stale DNS does
            name.cut()
            started = asyncio.create_task(rt.run(echo, "during"))
            await eventually(lambda: "is read-only" in caplog.text)
            name.port = old.port
            assert await started == "during"
            assert await ask(new.url, f"SELECT count(*) {OURS}") == 0

        both = f"postgresql://postgres@127.0.0.1:{new.port},127.0.0.1:{old.port}/postgres"
        async with perdure.connect(both, agents=[echo]) as rt:
            assert await rt.run(echo, "before") == "before"
            await asyncio.to_thread(old.stop, "fast")  # which sends the standby all that there is
            started = asyncio.create_task(rt.run(echo, "after"))
            await ask(new.url, "SELECT pg_promote()")
            assert await started == "after"
            assert len(await rt.runs()) == 3


@pytest.mark.slow
async def test_every_connection_leaves_a_node_that_turns_read_only_without_closing_them(caplog):
    with Postgres() as server:
        async with perdure.connect(server.url, worker=False) as rt:
            await rt.start("a")
            assert await rt.runs()
            before = await ask(server.url, f"SELECT array_agg(pid) {OURS}")
            await ask(server.url, "ALTER SYSTEM SET default_transaction_read_only = on")
            await ask(server.url, "SELECT pg_reload_conf()")
            await eventually(lambda: _is_read_only(server.url))
            writing = asyncio.create_task(rt.start("a"))
            await eventually(lambda: "is read-only" in caplog.text)
            reading = asyncio.create_task(rt.runs())
            # Only the connection for hints, which is unused for now, may be left.
            left = f"SELECT count(*) = 0 {OURS} AND pid = ANY (ARRAY{before}) AND query LIKE '%perdure.%'"
            await eventually(lambda: ask(server.url, left))
            await ask(server.url, "ALTER SYSTEM RESET default_transaction_read_only")
            await ask(server.url, "SELECT pg_reload_conf()")
            await asyncio.gather(writing, reading)
            assert len(await rt.runs()) == 2


async def _is_read_only(url):
    return await ask(url, "SHOW default_transaction_read_only") == "on"


async def test_a_silent_first_host_does_not_hide_the_second(url, monkeypatch):
    monkeypatch.setattr("perdure.infrastructure.postgres.database.CONNECT_TIMEOUT", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        both = url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        async with perdure.connect(both, agents=[echo]) as rt:
            assert await rt.run(echo, "hi") == "hi"


@pytest.mark.parametrize(
    "refusal", [("XX000", "Max client connections reached"), ("08P01", "query_wait_timeout")]
)
async def test_a_poolers_refusals_are_waited_out(url, refusal):
    calls = []

    @tool
    async def pay() -> str:
        calls.append(1)
        pooler.refusal = refusal
        pooler.cut()
        return "paid"

    @workflow
    async def order(ctx: Context) -> str:
        return await ctx.call(pay)

    async with forwarded(url) as pooler, perdure.connect(pooler.url, agents=[order, echo]) as rt:
        run = await rt.start(order)
        await eventually(lambda: calls)
        other = asyncio.create_task(rt.run(echo, "hi"))
        await eventually(lambda: pooler.refused > 15)
        pooler.refusal = None
        assert (await run.result(), await other, calls) == ("paid", "hi", [1])
        assert not await logged(run, "request.opened")


async def test_a_poolers_word_that_the_url_is_wrong_is_no_outage(url):
    async with forwarded(url) as pooler:
        pooler.refusal = ("XX000", "Tenant or user not found")
        with pytest.raises(ConfigError, match=r"Tenant or user not found\. Check the URL"):
            async with perdure.connect(pooler.url):
                pass
    with PgBouncer(url) as bouncer, pytest.raises(ConfigError, match="Check the URL"):
        async with perdure.connect(bouncer.url.replace("//postgres", "//nobody")):
            pass


@pytest.mark.parametrize(
    ("state", "message", "error"),
    [
        ("XX000", "a bug in the server", asyncpg.InternalServerError),
        ("53400", "temporary file size exceeds temp_file_limit", asyncpg.ConfigurationLimitExceededError),
        ("23505", "always a duplicate", asyncpg.UniqueViolationError),
        ("53200", "out of shared memory: increase max_locks_per_transaction", ConfigError),
        ("40P01", "deadlock detected", Unavailable),
    ],
)
async def test_only_an_error_that_may_pass_is_an_outage(url, state, message, error):
    pool = await Database(url).pool(1)
    try:
        with pytest.raises(error, match=message):
            await pool.rows(f"DO $$ BEGIN RAISE '{message}' USING ERRCODE = '{state}'; END $$")
    finally:
        await pool.close()


@pytest.mark.slow
async def test_a_killed_workers_run_is_taken_over_long_before_its_lease_ends(fleet, client):
    fleet.trap("model1", "r")
    await fleet.add(2, lease=600)
    run = await client.start("once", "r", id="r")
    await fleet.kill(await fleet.sprung("r"))
    assert await run.result() == "Result: paid"
    assert len(fleet.passed("paid", "r")) == 1


@pytest.mark.slow
async def test_a_live_worker_keeps_its_run_when_its_connections_drop(fleet, client, url, sql):
    fleet.trap("uncommitted1", "r")  # its event loop is blocked, so only its heartbeat can reconnect
    victim = await fleet.add(lease=600, url=f"{url}?application_name=victim")
    run = await client.start("once", "r", id="r")
    await fleet.sprung("r")
    its = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'victim'"
    async with perdure.connect(url, agents=[echo]):
        assert await sql.fetch(its)
        await asyncio.sleep(2.5)  # the fault is the passing of time
        await fleet.stop(victim)  # now it cannot reconnect, but it keeps the one connection
        await asyncio.sleep(2.5)
        assert await sql.fetchval("SELECT (status, epoch) FROM perdure.runs") == ("running", 1)
        await fleet.kill(victim)
        await eventually(lambda: sql.fetchval("SELECT status = 'queued' FROM perdure.runs"))
    assert not await logged(run, "run.recovered")


@pytest.mark.slow
async def test_a_worker_whose_own_connection_dropped_leaves_the_others_to_their_leases(
    fleet, client, url, sql
):
    fleet.trap("model1", "r")
    await fleet.add(lease=600)
    await client.start("once", "r", id="r")
    victim = await fleet.sprung("r")
    async with perdure.connect(url, agents=[echo], lease=600):
        await fleet.stop(victim)
        assert await sql.fetch(f"SELECT pg_terminate_backend(pid) {OURS}")
        await asyncio.sleep(2.5)  # the fault is the passing of time
        assert await sql.fetchval("SELECT (status, epoch) FROM perdure.runs") == ("running", 1)


class Sentinel(Redis):
    READY = "Sentinel ID is"

    def _arguments(self):
        return [
            self._keeper.write("sentinel.conf", ""),
            "--sentinel",
            "--bind",
            "127.0.0.1",
            "--port",
            self.port,
        ]


async def test_redis_sentinel_is_refused(url):
    with Sentinel() as sentinel:
        for scheme in ("redis", "redis+sentinel", "sentinel"):
            with pytest.raises(ConfigError, match="Sentinel is not supported"):
                async with perdure.connect(url, redis=f"{scheme}://127.0.0.1:{sentinel.port}"):
                    pass
