"""What is particular to a database in a file."""

import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import pytest

import perdure
from perdure.infrastructure.serving_factory import open_backend
from perdure.infrastructure.sqlite import database
from perdure.testing import ScriptedModel
from perdure.testing.conformance.driver import NOW, Driver
from tests.support.waiting import eventually

greeter = perdure.Agent("greeter", model=ScriptedModel(["hello"]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "perdure.db"


def url(path):
    return f"sqlite:///{path}"


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def greet(path, **options):
    async with perdure.connect(url(path), agents=[greeter]) as rt:
        return await rt.run(greeter, "hi", **options)


@asynccontextmanager
async def python(code, *arguments):
    command = sys.executable, "-c", code, *map(str, arguments)
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.fixture
def on_connect(monkeypatch):
    """Call it with a function, which is then given each connection that the backend opens."""

    def on_connect(hook, connect=database.connect):
        def hooked(path):
            hook(db := connect(path))
            return db

        monkeypatch.setattr(database, "connect", hooked)

    return on_connect


SHARER = """
import asyncio, sys, perdure
from perdure.testing import ScriptedModel, call

url, ledger, name = sys.argv[1:]

def record(ctx: perdure.ToolContext) -> None:
    "Write to the ledger."
    with open(ledger, "a") as file:
        file.write(ctx.run_id + "\\n")

agent = perdure.Agent("agent", model=ScriptedModel([call("record"), "done"]), tools=[record])

async def main():
    async with perdure.connect(url, agents=[agent]) as rt:
        ids = "shared", name + "a", name + "b"
        print(*await asyncio.gather(*(rt.run(agent, "go", id=id) for id in ids)))

print("ready", flush=True)
input()
asyncio.run(main())
"""


@pytest.mark.slow
async def test_many_processes_create_and_use_one_file_at_once(tmp_path):
    path, ledger, names = tmp_path / "new" / "folder" / "perdure.db", tmp_path / "ledger", "123456"
    async with AsyncExitStack() as stack:
        processes = [await stack.enter_async_context(python(SHARER, url(path), ledger, n)) for n in names]
        for process in processes:
            assert await process.stdout.readline() == b"ready\n"
        outputs = await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    assert [output for output, _ in outputs] == [b"done done done\n"] * len(names)
    assert sorted(ledger.read_text().split()) == [*(n + end for n in names for end in "ab"), "shared"]
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


HOLDER = """
import asyncio, sys
from perdure.infrastructure.serving_factory import open_backend
from perdure.testing.conformance.driver import WORKER, Driver, alive

async def main():
    async with open_backend(sys.argv[1]) as backend, alive(backend, WORKER, lease=3600):
        await Driver(backend).running("run")
        print("holding", flush=True)
        input()

asyncio.run(main())
"""


async def test_a_killed_worker_is_seen_to_be_dead_before_its_lease_runs_out(path):
    async with open_backend(url(path)) as backend:
        async with python(HOLDER, url(path)) as holder:
            assert await holder.stdout.readline() == b"holding\n"
            assert await backend.scheduler.reap("other", NOW) == 0
        assert await backend.scheduler.reap("other", NOW) == 1


async def test_every_connection_uses_wal_and_syncs_its_commits(path, on_connect):
    await greet(path)
    sql(path, "PRAGMA journal_mode = DELETE")
    synchronous = []
    on_connect(lambda db: synchronous.extend(db.execute("PRAGMA synchronous").fetchone()))
    await greet(path)
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]
    assert set(synchronous) == {2}  # FULL


async def test_a_new_file_is_private_to_its_owner(path):
    await greet(path)
    assert path.stat().st_mode & 0o077 == 0


async def test_an_empty_file_with_an_awkward_name_can_be_opened_twice(tmp_path):
    path = tmp_path / "my %41 #1 é.db"
    path.touch()
    async with perdure.connect(url(path), worker=False) as rt:
        await greet(path, id="run")
        assert await (await rt.get("run")).result() == "hello"


async def assert_refused_and_unchanged(path, why):
    def contents():
        # The index of a WAL is scratch memory, which any reader rebuilds.
        return {file: file.read_bytes() for file in path.parent.iterdir() if not file.name.endswith("-shm")}

    before = contents()
    with pytest.raises(perdure.ConfigError, match=why) as refusal:
        await greet(path)
    assert str(path) in str(refusal.value)
    assert contents() == before


@pytest.mark.parametrize("data", [b"\n", b"notes", b"a,b\n1,2\n" * 1000, bytes(4096)], ids=len)
async def test_a_file_that_is_no_database_is_refused_and_unchanged(path, data):
    path.write_bytes(data)
    await assert_refused_and_unchanged(path, "not a Perdure database")


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize(
    "statement", ["CREATE TABLE runs (id)", "PRAGMA application_id = 7", "PRAGMA user_version = 1"]
)
async def test_another_programs_database_is_refused_and_unchanged(path, journal, statement):
    sql(path, f"PRAGMA journal_mode = {journal}")
    sql(path, statement)
    await assert_refused_and_unchanged(path, "not a Perdure database")


CRASHER = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
os._exit(0)
"""


async def test_the_wal_that_another_program_left_is_not_folded_into_its_database(path):
    async with python(CRASHER, path) as crasher:
        await crasher.wait()
    assert Path(f"{path}-wal").stat().st_size
    await assert_refused_and_unchanged(path, "not a Perdure database")


async def test_a_database_from_a_newer_version_is_refused_and_unchanged(path):
    async with perdure.connect(url(path), worker=False):
        sql(path, "PRAGMA user_version = 999")
    await assert_refused_and_unchanged(path, "newer Perdure.*version 999.*Upgrade")


async def test_a_database_that_was_cut_short_is_refused_and_unchanged(path):
    async with perdure.connect(url(path), worker=False):
        pass
    os.truncate(path, 5000)
    await assert_refused_and_unchanged(path, "damaged.*backup")


@pytest.mark.parametrize("name", ["folder", "file/perdure.db", "loop", "x" * 300], ids=lambda name: name[:20])
async def test_a_path_that_cannot_be_a_file_is_refused(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(perdure.ConfigError, match=f"{name} cannot be opened.*folder that you can write to"):
        await greet(tmp_path / name)


UNPRIVILEGED = """
import asyncio, os, pathlib, sys
from perdure import ConfigError
from perdure.infrastructure.sqlite import SqliteBackend

async def open_file(path):
    async with SqliteBackend(path):
        pass

asyncio.run(open_file(sys.argv[1]))  # while every module can still be read
if os.geteuid() == 0:  # root can write anywhere
    os.seteuid(65534)
try:
    asyncio.run(open_file(sys.argv[2]))
except ConfigError as error:
    print(error)
"""


@pytest.mark.slow
async def test_a_folder_that_cannot_be_written_to_is_refused(path, tmp_path):
    folder = tmp_path / "read-only"
    folder.mkdir(0o555)
    async with python(UNPRIVILEGED, path, folder / "perdure.db") as process:
        output, _ = await process.communicate()
    assert b"Permission denied" in output
    assert b"Name a file in a folder that you can write to" in output


class Disk:
    """Limits the pages of the backend's connections, so that SQLite itself finds the disk full."""

    def __init__(self, on_connect):
        self._connections = []
        on_connect(self._connections.append)

    def limit(self, pages):
        # The first connection only prepared the file, and is closed.
        for db in self._connections[1:]:
            db.execute(f"PRAGMA max_page_count = {pages}")


async def test_a_full_disk_refuses_a_start_and_loses_nothing(path, on_connect):
    disk = Disk(on_connect)
    async with perdure.connect(url(path), worker=False) as rt:
        await rt.start("greeter", "hi", id="before")
        disk.limit(1)
        for size in (50_000, 500_000):  # in the log, and as a blob
            with pytest.raises(perdure.StorageFull, match=r"perdure\.db is full\. Free some space"):
                await rt.start("greeter", "x" * size, id="large")
        assert [run.id for run in await rt.runs()] == ["before"]
        disk.limit(10**6)
        await rt.start("greeter", "x" * 50_000, id="large")
    assert await greet(path, id="before") == "hello"
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


FILLER = """
import asyncio, logging, resource, sys, perdure
from perdure.testing import ScriptedModel, call

calls = []
no_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

async def fill() -> str:
    "Leave no room for this call's result."
    calls.append(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, no_limit[1]))
    return "x" * 50_000

class Operator(logging.Handler):
    def emit(self, record):
        if "Trying again" in record.getMessage():
            resource.setrlimit(resource.RLIMIT_FSIZE, no_limit)
            print(record.getMessage())

logging.getLogger("perdure").addHandler(Operator())
agent = perdure.Agent("agent", model=ScriptedModel([call("fill"), "done"]), tools=[fill])
print(perdure.run(agent, "go", sys.argv[1]), len(calls))
"""


@pytest.mark.slow
async def test_a_worker_that_cannot_write_says_so_and_goes_on_when_there_is_room(path):
    async with python(FILLER, url(path)) as filler:
        output, _ = await filler.communicate()
    warning, *_, result = output.decode().splitlines()
    assert f"{path} cannot be written" in warning
    assert "free space" in warning
    assert result == "done 1"
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]


async def test_the_event_loop_and_readers_go_on_while_another_connection_holds_the_lock(path, on_connect):
    statements = []
    on_connect(lambda db: db.set_trace_callback(statements.append))
    async with perdure.connect(url(path), worker=False) as rt:
        await rt.start("greeter", "hi", id="before")
        statements.clear()
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            starting = asyncio.create_task(rt.start("greeter", "hi", id="after"))
            await eventually(lambda: "BEGIN IMMEDIATE" in statements)
            assert [run.id for run in await rt.runs()] == ["before"]
            assert not starting.done()
        assert (await starting).id == "after"
    # Had the first try blocked the loop, the lock would have outlasted it.
    assert statements.count("BEGIN IMMEDIATE") == 1


async def test_a_lock_that_outlasts_the_wait_is_named_and_changes_nothing(path, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0)
    async with open_backend(url(path)) as backend:
        db = Driver(backend)
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(perdure.Unavailable, match=r"perdure\.db is locked"):
                await db.start("run")
        await db.start("run")


async def test_the_log_is_checkpointed_only_under_the_write_lock_and_stays_small(path, monkeypatch):
    is_locked = []
    connect = database.connect

    def note_lock(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as other, pytest.raises(Exception, match="locked"):
                other.execute("BEGIN IMMEDIATE")
            is_locked.append(True)

    def traced(path):
        db = connect(path)
        assert db.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
        db.set_trace_callback(note_lock)
        return db

    monkeypatch.setattr(database, "connect", traced)
    async with perdure.connect(url(path), worker=False) as rt:
        for _ in range(30):
            await rt.start("nobody", "x" * 500_000)
            assert os.path.getsize(f"{path}-wal") < 2 * database.WAL_BYTES
    assert len(is_locked) >= 2
