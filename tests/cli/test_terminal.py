"""`perdure run` with a person at a terminal."""

import signal

from tests.support.waiting import eventually

CTRL_C, CTRL_D = "\x03", "\x04"
APPROVE, DOUBT = "[e]dit, [l]ater: ", "[f]ailed, [l]ater: "


async def test_only_a_yes_typed_after_the_question_approves(shell):
    terminal = shell.terminal("run", "shop.py:support", "hi")
    terminal.type("y\n")
    await terminal.says("refund(cents=900)")
    await terminal.answer(APPROVE, "")
    await terminal.says(APPROVE)
    assert shell.effects == []
    terminal.type("y\n")
    assert await terminal.code() == 0
    assert "  refund(cents=900)\n  refund -> refunded 900\nResult: refunded 900\nRun " in terminal.screen


async def test_each_call_is_asked_about_and_can_be_edited_or_denied(shell):
    terminal = shell.terminal("run", "shop.py:double", "hi")
    for wrong, complaint in [("500", "not a JSON object"), ('{"cents": "many"}', "integer")]:
        await terminal.answer(APPROVE, "e")
        await terminal.answer("(JSON): ", wrong)
        await terminal.says(complaint)
    await terminal.answer(APPROVE, "edit")
    await terminal.answer("(JSON): ", '{"cents": 500}')
    await terminal.answer(APPROVE, "n")
    await terminal.answer("(optional): ", "One is enough.")
    assert await terminal.code() == 0
    assert shell.effects == ["refund 500"]
    assert "denied this call. One is enough." in terminal.screen


async def test_a_doubt_can_be_retried_and_then_settled_with_a_result(shell):
    terminal = shell.terminal("run", "shop.py:mailer", "hi")
    await terminal.answer(DOUBT, "r")
    await terminal.answer(DOUBT, "d")
    await terminal.answer("optional): ", "it arrived")
    assert await terminal.code() == 0
    assert "Result: it arrived" in terminal.screen
    assert shell.effects == ["send a", "send a"]


async def test_a_request_left_for_later_is_asked_by_the_next_run_on_the_thread(shell):
    first = shell.terminal("run", "shop.py:support", "hi", "--thread", "t", "--id", "a")
    await first.says(APPROVE)
    first.type(CTRL_D)
    assert await first.code() == 3
    assert "perdure approve req_" in first.screen

    second = shell.terminal("run", "shop.py:support", "again", "--thread", "t")
    await second.says("Run a is ahead")
    await second.answer(APPROVE, "y")
    await second.answer(APPROVE, "l")
    assert await second.code() == 3
    assert shell.effects == ["refund 900"]


async def test_a_question_goes_away_when_somebody_else_settles_it(shell):
    terminal = shell.terminal("run", "shop.py:double", "hi")
    await terminal.says(APPROVE)
    async with shell.connect() as rt:
        await rt.deny(next(each.id for each in await rt.requests() if each.id in terminal.screen))
    await terminal.says("no longer open")
    await terminal.answer(APPROVE, "y")
    assert await terminal.code() == 0
    assert len(shell.effects) == 1


async def test_text_of_a_failed_attempt_is_marked_as_void(shell):
    terminal = shell.terminal("run", "shop.py:stumbling", "hi")
    await terminal.says("Wrong start")
    shell.go()
    await terminal.says("does not count")
    await terminal.says("Right answer.")
    assert await terminal.code() == 0


async def test_ctrl_c_at_a_question_cancels_the_run_and_withdraws_the_request(shell):
    terminal = shell.terminal("run", "shop.py:support", "hi")
    await terminal.says(APPROVE)
    terminal.type(CTRL_C)
    assert await terminal.code() == 130
    async with shell.connect() as rt:
        assert [(state.status, state.requests) for state in await rt.runs()] == [("cancelled", ())]


async def test_ctrl_c_waits_for_a_once_tool(shell):
    terminal = shell.terminal("run", "shop.py:cashier", "hi")
    await eventually(lambda: shell.effects)
    terminal.type(CTRL_C)
    await terminal.says("Cancelling")
    shell.go()
    await terminal.says("charge -> charged")
    await terminal.says("is cancelled")
    assert await terminal.code() == 130


async def test_a_second_ctrl_c_quits_at_once(shell):
    terminal = shell.terminal("run", "shop.py:cashier", "hi")
    await eventually(lambda: shell.effects)
    terminal.type(CTRL_C)
    await terminal.says("Cancelling")
    terminal.type(CTRL_C)
    assert await terminal.code() == -signal.SIGINT


SIGNALLED = """
import asyncio, signal
from perdure import Run, Runtime
from shop import support

async def signalled(self, *arguments, write={method}, **options):
    signal.raise_signal(signal.SIGINT)
    await asyncio.sleep(0.05)
    return await write(self, *arguments, **options)

{method} = signalled
"""
"""An agent's file that has a Ctrl-C come while a write is on its way."""


async def test_a_double_tap_on_ctrl_c_quits_only_once_the_cancel_is_stored(shell):
    (shell.folder / "hasty.py").write_text(SIGNALLED.format(method="Run.cancel"))
    terminal = shell.terminal("run", "hasty.py:support", "hi", "--id", "r")
    await terminal.says(APPROVE)
    terminal.type(CTRL_C)
    assert await terminal.code() == -signal.SIGINT
    assert terminal.is_restored
    await shell("run", "shop.py:support", "--id", "r", code=4)


async def test_a_ctrl_c_during_the_start_cancels_the_run_that_is_started(shell):
    (shell.folder / "hasty.py").write_text(SIGNALLED.format(method="Runtime.start"))
    assert await shell.terminal("run", "hasty.py:support", "hi").code() == 130
    async with shell.connect() as rt:
        assert [state.status for state in await rt.runs()] == ["cancelled"]
