"""`perdure run` without a terminal."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.shell import COMMAND
from tests.providers.wires import Chat
from tests.support.waiting import eventually


async def test_stdout_gets_the_answer_and_nothing_else(shell):
    done = await shell("run", "shop.py:chatty", "hi")
    assert done.out == "Result: quiet\n"
    assert "debugging" in done.err and "chatter()" in done.err


async def test_a_thread_remembers_and_a_prompt_can_come_from_stdin(shell):
    await shell("run", "shop.py:echo", "one", "--thread", "t")
    done = await shell("run", "shop:echo", "-", "--thread", "t", stdin="twö".encode())
    assert done.out == "You said: one | twö\n"


async def test_json_holds_the_state_and_a_typed_output(shell):
    document = (await shell("run", "shop.py:judge", "hi", "--id", "r", "--json")).json
    assert (document["id"], document["status"], document["output"]) == ("r", "completed", {"fair": True})


async def test_text_is_printed_before_the_model_has_finished(shell):
    process = shell.start("run", "shop.py:halting", "hi", "--stream")
    await process.says("First half, ")
    shell.go()
    assert (await process.done()).out == "First half, second half.\n"


async def test_a_pipe_gets_no_text_of_an_attempt_that_failed(shell):
    shell.go()
    done = await shell("run", "shop.py:stumbling", "hi")
    assert done.out == "Right answer.\n"
    assert "The line broke." in done.err


async def test_a_model_can_be_tried_with_no_file(shell, server):
    server.answer(Chat().reply("Paris."))
    done = await shell("run", "--model", "openai-compatible:tiny", "Capital of France?")
    assert done.out == "Paris.\n"
    assert "Capital of France?" in str(server.last["messages"])


async def test_the_printed_commands_settle_an_approval_and_continue_the_run(shell):
    place = "--url", "sqlite:///my runs.db", "--tenant", "acme"
    paused = await shell("run", "shop.py:support", "hi", *place, code=3)
    assert paused.out == "" and "refund(cents=900)" in paused.err
    assert paused.err.count("perdure approve") == 1
    assert shell.effects == []

    await shell(*paused.suggested("approve"))
    assert (await shell(*paused.suggested("run"))).out == "Result: refunded 900\n"
    assert shell.effects == ["refund 900"]


async def test_an_approved_call_runs_though_the_one_beside_it_still_waits(shell):
    paused = await shell("run", "shop.py:double", "hi", code=3)
    assert paused.err.count("perdure approve") == 2
    await shell(*paused.suggested("approve"))
    await shell(*paused.suggested("run"), code=3)
    assert len(shell.effects) == 1


async def test_the_request_of_the_run_ahead_on_the_thread_is_shown(shell):
    first = (await shell("run", "shop.py:support", "hi", "--thread", "t", "--id", "a", "--json", code=3)).json
    done = await shell("run", "shop.py:support", "again", "--thread", "t", "--id", "b", "--json", code=3)
    assert (done.json["status"], done.json["ahead"]["id"]) == ("queued", "a")
    assert "queued behind run a" in done.err
    assert done.suggested("approve") == ["approve", first["requests"][0]["id"]]


async def test_a_run_that_killed_its_process_comes_back_in_doubt_and_is_not_repeated(shell):
    await shell("run", "shop.py:crasher", "hi", "--id", "r", code=-signal.SIGKILL)
    done = await shell("run", "shop.py:crasher", "hi", "--id", "r", code=3)
    assert "may or may not have happened" in done.err and "perdure resolve req_" in done.err
    assert shell.effects == ["crash"]


async def test_a_failed_run_exits_with_its_reason(shell):
    said = (await shell("run", "shop.py:fragile", "hi", "--id", "r", code=1)).err
    assert "failed (model_auth): The key is wrong." in said and "perdure resume r" in said


async def test_a_run_paused_in_memory_is_said_to_be_lost(shell):
    assert "lost" in (await shell("run", "shop.py:support", "hi", "--url", "memory://", code=3)).err


async def test_a_run_cancelled_from_elsewhere_has_its_own_code(shell):
    process = shell.start("run", "shop.py:halting", "hi", "--id", "r", "--stream")
    await process.says("First half")
    await shell("cancel", "r", "--reason", "too slow")
    done = await process.done()
    assert done.code == 4 and "too slow" in done.err


async def test_sigterm_lets_the_tool_finish_and_leaves_the_run_to_be_continued(shell):
    process = shell.start("run", "shop.py:cashier", "hi")
    await eventually(lambda: shell.effects)
    process.popen.terminate()
    await process.says("unfinished")
    shell.go()
    done = await process.done()
    assert done.code == 143
    assert (await shell(*done.suggested("run"))).out == "Result: charged\n"
    assert shell.effects == ["charge"]


@pytest.mark.slow
async def test_a_reader_that_goes_away_ends_the_command_quietly(shell):
    command = [COMMAND, "run", "shop.py:echo", "hi", "--stream"]
    popen = shell.popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    popen.stdout.close()
    assert (popen.stderr.read(), popen.wait()) == (b"", 141)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("command", [None, [str(COMMAND)]], ids=["forked", "spawned"])
@pytest.mark.slow
def test_a_command_does_not_outlive_a_test_that_is_killed(shell, command):
    script = f"""
import contextlib, pathlib, sys
from tests.cli.shell import Shell
shell = Shell(pathlib.Path.cwd(), contextlib.ExitStack())
print(shell.start("worker", "shop.py:echo", command={command!r}).popen.pid, flush=True)
sys.stdin.read()
"""
    shell.env["PYTHONPATH"] = str(Path(__file__).parents[2])
    test = shell.popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    pid = int(test.stdout.readline())

    def is_gone():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
        except OSError:
            return True

    asyncio.run(eventually((shell.folder / ".perdure").exists))
    assert not is_gone()
    test.kill()
    try:
        asyncio.run(eventually(is_gone))
    finally:
        if not is_gone():
            os.kill(pid, signal.SIGKILL)
