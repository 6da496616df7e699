import asyncio
import signal
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import pytest

import perdure
from perdure import ToolContext, tool, workflow
from perdure.infrastructure.serving_factory import open_backend
from perdure.infrastructure.sqlite import SqliteBackend
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.meter import Charge
from perdure.kernel.storage.graph import Edge, GraphStore
from perdure.kernel.storage.search import Memory, Namespace, Passage, Vector, VectorStore
from perdure.kernel.storage.tasks import TaskStore
from perdure.testing import ManualClock, call
from tests.cli import shop, team
from tests.cli.conftest import shell  # noqa: F401
from tests.support.services import new_database
from tests.support.waiting import eventually, reaches

FILE = ".perdure/perdure.db"
SOURCE = f"sqlite:///{FILE}"
SPACE = Namespace("acme", "notes")


@pytest.fixture
def cli(request):
    return request.getfixturevalue("shell")


@tool
def pay(ctx: ToolContext) -> str:
    shop.note(f"pay {ctx.idempotency_key}")
    if not Path("go").exists():
        raise perdure.OutcomeUnknown
    return "paid"


@workflow
async def sleeper(ctx) -> str:
    await ctx.call(shop.note, "before sleep")
    await ctx.sleep(3600)
    return "awake"


payer = shop.calling("payer", [pay], call("pay"))
AGENTS = [shop.echo, shop.support, payer, sleeper, team.office, team.clerk]


def in_file(statement):
    with closing(sqlite3.connect(FILE, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def one_run(cli):
    async with cli.connect(shop.echo) as rt:
        await rt.run(shop.echo, "hi", id="only")


async def fill_stores():
    async with open_backend(SOURCE) as backend:
        await backend.stores[Memory]().put(
            SPACE, [Passage(id, f"{id} é", {"by": id}, terms={id: 1.0}) for id in ("tea", "jam")]
        )
        await backend.stores[VectorStore]().put(
            SPACE, "m", [Vector("tea", [3, 4], {"by": "tea"}), Vector("jam", [0, -1], {})]
        )
        await backend.stores[GraphStore]().add("acme", "s", [Edge("tea", "needs", "milk")])
        await backend.stores[TaskStore]().add(AgentId("acme", "echo", "t"), "said", "k", "Brew", 9)
        await backend.meter.add("acme", [Charge(key="spent", amount=2.5, limit=9, expires=2e10)], 0)
        await backend.blobs.put("acme", "said", "k", bytes(range(256)))


async def recalled(url):
    async with open_backend(url) as backend:
        memory, vectors = backend.stores[Memory](), backend.stores[VectorStore]()
        vectors = await vectors if asyncio.iscoroutine(vectors) else vectors
        matches = [
            *await memory.search(SPACE, ["tea", "jam"], 5, {"by": "tea"}),
            *await vectors.search(SPACE, "m", [1, 1], 5, {}),
        ]
        return (
            [(match.id, round(match.score, 5)) for match in matches],
            await memory.get(SPACE, ["tea"]),
            await backend.meter.read("acme", ["spent"], 0),
            await backend.blobs.get("acme", "said", "k"),
        )


async def seen(rt):
    acme = rt.tenant("acme")
    return (
        *(await rt.runs(), await rt.requests(), await rt.verify(), await acme.verify()),
        *(await acme.history("echo", "t"), await acme.schedules(), await acme.tasks("echo", "t")),
    )


async def test_every_table_is_copied_and_unfinished_runs_finish_with_no_effect_repeated(cli, url, sql):
    async with cli.connect(*AGENTS) as rt:
        acme = rt.tenant("acme")
        for id in ("used", "erased", "asking"):
            run = await rt.start(shop.support, "hi", id=id, thread=id)
            await reaches(run, "waiting")
            if id != "asking":
                await rt.approve((await rt.requests())[0].id)
                await run.result()
        await rt.delete(shop.support, "erased")
        await reaches(await rt.start(payer, "hi", id="doubting"), "blocked")
        await reaches(await rt.start(sleeper, id="asleep"), "waiting")
        await rt.start(team.office, id="midway")
        await eventually(lambda: rt.requests(kind="question"))
        await acme.run(shop.echo, shop.NASTY, id="said", thread="t")
        await acme.fork(shop.echo, "t", at="said/input", to="fork")
        await acme.schedule("yearly", shop.echo, "hi", cron="0 0 29 2 *")
        await acme.follow(shop.echo, "news")
    await fill_stores()
    await cli("token", "issue", "ops")
    tokens, memories = (await cli("token", "list", "--json")).json, await recalled(SOURCE)
    async with cli.connect() as rt:
        before = await seen(rt)

    rows = (await cli("copy", SOURCE, "--url", url, "--json")).json["rows"]

    ours = {name for (name,) in in_file("SELECT name FROM sqlite_master WHERE type = 'table'")}
    theirs = {
        row[0] for row in await sql.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'")
    }
    assert set(rows) == ours - {"workers", "perdure_copied"} == theirs - {"workers", "meta"}
    for table, count in rows.items():
        copied = await sql.fetch(f"SELECT * FROM perdure.{table}")
        assert len(copied) == len(in_file(f"SELECT * FROM {table}")) == count > 0, table
        columns = {column[1] for column in in_file(f"PRAGMA table_info({table})")}
        assert set(copied[0].keys()) == columns - {{"runs": "revision", "slips": "format"}.get(table)}
    assert await sql.fetchval(
        "SELECT (to_regclass('perdure.vectors_hnsw_2') IS NULL) = (to_regtype('vector') IS NULL)"
    )
    assert await recalled(url) == memories and len(memories[0]) == 3
    assert (await cli("token", "list", "--json", "--url", url)).json == tokens
    async with perdure.connect(url, worker=False) as rt:
        assert await seen(rt) == before

    cli.go()
    effects, clock = cli.effects, ManualClock(datetime.now(UTC))
    async with perdure.connect(url, agents=AGENTS, clock=clock, settings={"poll": 0.02}) as rt:
        assert await rt.run(shop.support, "hi", id="used", thread="used") == "Result: refunded 900"
        with pytest.raises(perdure.Conflict):
            await rt.start(shop.support, "hi", id="erased", thread="erased")
        await rt.approve((await rt.requests(kind="approval"))[0].id)
        await (await rt.get("asking")).result()
        await rt.resolve((await rt.requests(run_id="doubting"))[0].id, "retry")
        assert await (await rt.get("doubting")).result() == "Result: paid"
        for answer in ("x", 3):
            await rt.answer((await eventually(lambda: rt.requests(kind="question")))[0].id, answer)
        assert await (await rt.get("midway")).result() == ["<x>", 3]
        await clock.advance(3600)
        assert await (await rt.get("asleep")).result() == "awake"
        assert (await rt.verify()).ok
    (first_try,) = [line for line in effects if line.startswith("pay idem_")]
    assert cli.effects == [*effects, "refund 900", first_try]


@pytest.mark.slow
async def test_a_dead_workers_run_is_taken_over_and_the_file_is_refused_until_that_is_undone(cli, url, sql):
    crash = ("run", "shop.py:crasher", "hi", "--id", "r")
    cli.env["PERDURE_LEASE"] = "600"
    await cli(*crash, code=-signal.SIGKILL)
    async with SqliteBackend(cli.folder / ".perdure/perdure.db") as opened_earlier:
        assert "ROWS" in (await cli("copy", SOURCE, "--url", url)).out
        with pytest.raises(perdure.ConfigError, match="was copied"):
            await opened_earlier.runs.get("default", "r")
    assert "may or may not have happened" in (await cli(*crash, "--url", url, code=3)).err
    assert cli.effects == ["crash"]

    assert "already copied" in (await cli("copy", SOURCE, "--url", url, code=6)).err
    async with new_database(url) as another:
        await cli("migrate", "--url", another)
        clone, identity = (
            await asyncpg.connect(another),
            await sql.fetchval("SELECT identity FROM perdure.meta"),
        )
        await clone.execute("UPDATE perdure.meta SET identity = $1", identity)
        await clone.close()
        assert "was copied to" in (await cli("copy", SOURCE, "--url", another, code=2)).err
    await cli.refused(2, {"run shop.py:echo hi": "was copied to", "migrate --check": "was copied to"})
    in_file((await cli("runs", code=2)).err.rpartition(": ")[2])
    assert len((await cli("runs", "--json")).json) == 1


@pytest.mark.parametrize("moment", ["NOT DEFERRABLE", "INITIALLY DEFERRED"], ids=["copying", "committing"])
@pytest.mark.slow
async def test_a_copy_that_is_killed_leaves_nothing_and_can_be_made_again(cli, url, sql, moment):
    await one_run(cli)
    await cli("migrate", "--url", url)
    await sql.execute(f"""SELECT pg_advisory_lock(1);
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON perdure.events {moment}
        FOR EACH ROW EXECUTE FUNCTION hold()""")
    process = cli.start("copy", SOURCE, "--url", url)
    held = "SELECT pid FROM pg_stat_activity WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    pid = await eventually(lambda: sql.fetchval(held))
    process.popen.kill()
    await process.done()
    await sql.execute("SELECT pg_terminate_backend($1, 10000), pg_advisory_unlock(1)", pid)

    assert await sql.fetchval("SELECT count(*) FROM perdure.runs") == 0
    await cli("runs", code=2 if moment == "INITIALLY DEFERRED" else 0)
    assert (await cli("copy", SOURCE, "--url", url, "--json")).json["rows"]["runs"] == 1


@pytest.mark.slow
async def test_what_cannot_be_copied_is_refused_with_the_way_out_and_no_password(cli, url, sql):
    await one_run(cli)
    url += f"{'&' if '?' in url else '?'}{'ssl' * bool(urlsplit(url).password)}password=swordfish"

    async def refused(code, words, source=SOURCE, target=url):
        done = await cli("copy", source, "--url", target, code=code)
        assert words in done.err and not done.out and "swordfish" not in done.err

    await asyncio.gather(
        refused(2, "Only SQLite", source=url),
        refused(2, "Give --url postgresql://", target="sqlite:///other.db"),
        refused(2, "no Perdure database", source="sqlite:///typo.db"),
        refused(2, "no Perdure database", source="sqlite:///shop.py"),
    )
    async with cli.connect(shop.echo):
        await refused(6, "Stop the workers")
    [(version,)] = in_file("PRAGMA user_version")
    async with perdure.connect(url, agents=[shop.echo]):
        await refused(6, "has a live worker")
    for other, words in {version + 1: "Upgrade Perdure", version - 1: "perdure migrate"}.items():
        in_file(f"PRAGMA user_version = {other}")
        await refused(2, words)
        in_file(f"PRAGMA user_version = {version}")
        await sql.execute("UPDATE perdure.meta SET version = $1", other)
        await refused(2, words)
        await sql.execute("UPDATE perdure.meta SET version = $1", version)
    in_file("INSERT INTO edges VALUES ('t', 's', 'a' || char(0), 'is', 'b')")
    await refused(2, "a row of the table edges")
    await sql.execute("INSERT INTO perdure.tombstones VALUES ('default', 'old')")
    await refused(6, "already holds Perdure data (tombstones)")
    assert len((await cli("runs", "--json")).json) == 1


@pytest.mark.slow
async def test_runs_that_are_left_in_the_default_file_are_warned_of_until_they_are_copied(cli, url):
    default = "sqlite:///.perdure/perdure.db"
    await cli("run", "shop.py:echo", "hi", "--url", default)
    await cli("migrate", "--url", url)
    assert "would run again" in (await cli("runs", "--url", url)).err
    await cli("copy", default, "--url", url)
    assert (await cli("runs", "--url", url)).err == ""
