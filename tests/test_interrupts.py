"""Ctrl-C in `perdure.run`, with real processes and signals."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from tests.conftest import fresh_database
from tests.support.waiting import eventually

SCRIPT = """
import asyncio, contextlib, logging, os, signal, sys, time, perdure
from pathlib import Path

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may have it ignored

def note(word):
    with open("notes", "a") as notes:
        notes.write(word + " ")

def pay() -> None:
    note("paying")
    while not Path("go").exists():
        time.sleep(0.01)
    note("paid")

async def block_the_loop() -> None:
    pay()

def ship() -> None:
    note("shipped")

def release() -> None:
    note("released")

@perdure.workflow
async def order(ctx: perdure.Context, how: str) -> None:
    try:
        await ctx.call(block_the_loop if how == "blocking" else pay)
        await ctx.call(ship)
    finally:
        await ctx.call(release)

async def work():
    async with perdure.connect(agents=[order]) as rt:
        await (await rt.get("r")).result()

if sys.argv[1] == "twice":  # the second Ctrl-C comes while the script's own task is running
    logging.getLogger("perdure").addFilter(
        lambda record: "Cancelling" in record.msg and signal.raise_signal(signal.SIGINT)
    )
if sys.argv[1] in ("starting", "connecting"):
    from perdure.infrastructure.serving_factory import running

    async def start(*arguments, start=perdure.Runtime.start, **options):
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(0.05)
        return await start(*arguments, **options)

    @contextlib.asynccontextmanager
    async def hang(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        yield await asyncio.Future()

    perdure.Runtime.start = start
    if sys.argv[1] == "connecting":
        running.connect = hang
if sys.argv[1] == "worker":
    sys.exit(asyncio.run(work()))
try:
    perdure.run(order, sys.argv[1], id="r")
except KeyboardInterrupt:
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    note("interrupted")
"""


@pytest.fixture
async def paying(tmp_path, monkeypatch):
    """Starts the script, and gives its process once its `once` tool is in flight."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").touch()
    processes = []

    async def start(how):
        process = subprocess.Popen([sys.executable, "-c", SCRIPT, how], stderr=subprocess.PIPE, text=True)
        processes.append(process)
        await eventually(lambda: notes() == ["paying"])
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def notes():
    with open("notes") as file:
        return file.read().split()


def next_worker_cancels():
    Path("go").touch()
    worker = subprocess.run([sys.executable, "-c", SCRIPT, "worker"], capture_output=True, text=True)
    return "RunCancelled" in worker.stderr and "shipped" not in notes()


@pytest.mark.slow
async def test_the_call_in_flight_settles_and_the_clean_up_runs_before_the_script_hears(paying, tmp_path):
    process = await paying("thread")
    process.send_signal(signal.SIGINT)
    assert "Cancelling run r" in process.stderr.readline()
    (tmp_path / "go").touch()
    assert process.wait(30) == 0
    assert notes() == ["paying", "paid", "released", "interrupted"]
    async with perdure.connect(worker=False) as rt:
        state = await (await rt.get("r")).state()
    assert (state.status, state.reason, state.requests) == ("cancelled", "Ctrl-C", ())


@pytest.mark.slow
async def test_a_second_ctrl_c_gets_out_of_a_tool_that_never_ends(paying):
    process = await paying("thread")
    process.send_signal(signal.SIGINT)
    assert "Cancelling run r" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert notes() == ["paying", "interrupted"]
    assert next_worker_cancels()


@pytest.mark.slow
async def test_a_second_ctrl_c_that_lands_in_the_scripts_own_task_does_not_wait_for_the_tool(paying):
    process = await paying("twice")
    process.send_signal(signal.SIGINT)
    assert process.wait(15) == 130
    assert notes() == ["paying", "interrupted"]


@pytest.mark.slow
async def test_the_cancel_is_stored_even_if_a_tool_blocks_the_event_loop(paying):
    process = await paying("blocking")
    process.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):  # two signals at once would arrive as one
        process.wait(0.3)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    assert notes() == ["paying", "interrupted"]
    assert next_worker_cancels()


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres"], indirect=True)
@pytest.mark.slow
async def test_no_call_starts_after_a_ctrl_c_that_came_while_the_loop_was_blocked(
    paying, tmp_path, kind, monkeypatch
):
    async with fresh_database(kind, tmp_path) as database:
        monkeypatch.setenv("PERDURE_URL", database["url"])
        process = await paying("blocking")
        process.send_signal(signal.SIGINT)
        (tmp_path / "go").touch()
        assert process.wait(30) == 0
        assert notes() == ["paying", "paid", "released", "interrupted"]


@pytest.mark.parametrize(("moment", "runs"), [("connecting", []), ("starting", ["cancelled"])])
async def test_a_ctrl_c_before_the_run_exists_leaves_no_run_going(tmp_path, monkeypatch, moment, runs):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "go").touch()
    subprocess.run([sys.executable, "-c", SCRIPT, moment], check=True, timeout=30)
    assert notes()[-1] == "interrupted" and "shipped" not in notes()
    async with perdure.connect(worker=False) as rt:
        assert [state.status for state in await rt.runs()] == runs


LEAVES_A_THREAD = """
import asyncio, threading, time, perdure
from pathlib import Path

@perdure.tool(timeout=1)
def pay() -> None:
    threading.main_thread().join()  # the script has ended
    time.sleep(0.2)
    Path("paid").touch()

@perdure.workflow
async def order(ctx: perdure.Context) -> None:
    await ctx.call(pay)

async def main():
    async with perdure.connect("memory://", agents=[order], settings={"drain": 0.1}) as rt:
        assert (await (await rt.start(order)).wait()).status == "blocked"

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_scripts_exit_does_not_stop_a_once_tool_halfway(tmp_path):
    subprocess.run([sys.executable, "-c", LEAVES_A_THREAD], cwd=tmp_path, check=True, timeout=60)
    assert (tmp_path / "paid").exists()
