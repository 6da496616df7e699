"""`perdure demo`."""

import os
import re

import pytest

from tests.providers.wires import Call, Chat
from tests.support.model_server import Stream
from tests.support.waiting import eventually

MODEL = "--model", "openai-compatible:tiny"
REFUND = Call("refund", '{"order_id": "42", "cents": 1250}')


@pytest.fixture(autouse=True)
def leaves_no_files(shell):
    shell.env["TMPDIR"] = str(shell.folder)
    yield
    assert [path.name for path in shell.folder.iterdir() if not path.name.startswith("kept.db")] == [
        "shop.py"
    ]


def workers(out):
    return [int(pid) for pid in re.findall(r"pid (\d+)", out)]


def assert_gone(pids):
    assert pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_killed_refund_is_reconciled_by_a_second_worker_and_paid_once(shell):
    shell.env["PERDURE_URL"] = "sqlite:///production.db"
    done = await shell("demo")
    first, second = workers(done.out)
    assert first != second and done.err == ""
    for words in ["model is scripted", f"kill -9 {first}", "run.recovered", "settled by reconcile"]:
        assert words in done.out
    assert len(re.findall(r"^ \d +refund ", done.out, re.MULTILINE)) == 1
    assert_gone([first, second])


@pytest.mark.slow
async def test_it_runs_twice_on_one_database_and_leaves_other_runs_alone(shell):
    for _ in range(2):
        await shell("demo", "--url", "sqlite:///kept.db")
    runs = (await shell("runs", "--url", "sqlite:///kept.db", "--json")).json
    assert [run["status"] for run in runs] == ["completed", "completed"]
    assert runs[0]["agent"] != runs[1]["agent"]


@pytest.mark.slow
async def test_a_real_model_chooses_the_refund_and_is_denied_a_second(shell, server):
    server.answer(Chat().reply("", REFUND), Chat().reply("", REFUND), Chat().reply("All done."))
    done = await shell("demo", *MODEL)
    assert "scripted" not in done.out and "denies" in done.out
    assert done.out.count("-$12.50") == 1


@pytest.mark.slow
async def test_it_fails_if_no_refund_is_made(shell, server):
    server.answer(Chat().reply("No."))
    done = await shell("demo", *MODEL, code=1)
    assert "without asking for a refund" in done.err and "one refund" not in done.out
    assert_gone(workers(done.out))


@pytest.mark.slow
async def test_sigterm_leaves_no_worker_and_no_unfinished_run(shell, server):
    server.answer(Stream([], end="silent"))
    process = shell.start("demo", *MODEL, "--url", "sqlite:///kept.db")
    await eventually(lambda: server.requests)
    process.popen.terminate()
    done = await process.done()
    assert done.code == 143
    assert_gone(workers(done.out))
    runs = (await shell("runs", "--url", "sqlite:///kept.db", "--json")).json
    assert [run["status"] for run in runs] == ["cancelled"]


@pytest.mark.slow
async def test_a_database_or_model_that_cannot_work_is_refused(shell):
    await shell.refused(
        2, {"demo --url memory://": "lives in one process", "demo --model gpt": "provider:name"}
    )
