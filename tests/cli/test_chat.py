"""`perdure chat` with a person at a terminal."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from perdure import Caller
from perdure.serving import Gateway, Identity
from tests.cli.test_terminal import APPROVE, CTRL_C, CTRL_D, DOUBT
from tests.support.waiting import eventually

PROMPT = "\n> "
REDRAW = re.compile(r"\x1b\[(?:[0-9;]*m|\?25[hl]|1A|2K)")

HASTY = """
import signal
from shop import cashier
from perdure.serving.cli.terminal import err

def say(*parts, say=err.say, **options):
    say(*parts, **options)
    if any({words!r} in str(part) for part in parts):
        signal.raise_signal(signal.{signal})

err.say = say
"""
"""An agent's file that has the chat signal itself as soon as it has said some words."""
DOUBLE_TAP = """
import asyncio, signal
from shop import cashier
from perdure.serving.cli.chat.thread_client import LocalThread

async def cancel(self, id, cancel=LocalThread.cancel):
    signal.raise_signal(signal.SIGINT)
    await asyncio.sleep(0)
    await {storing}

LocalThread.cancel = cancel
"""
"""An agent's file that has a second Ctrl-C come while the cancel of the first is on its way."""


@pytest.fixture(autouse=True)
def agents(shell):
    for name in ("talk.py", "live.py"):
        shutil.copy(Path(__file__).with_name(name), shell.folder)


@pytest.fixture
def local(shell):
    return lambda agent, *more: shell.terminal("chat", f"talk.py:{agent}", *more)


@pytest.fixture
async def gateway(shell):
    """A gateway's process. Started again, it has the same port."""

    class Served:
        port = "0"

        async def start(self):
            process = shell.start("serve", "talk.py:everyone", "--port", self.port)
            await process.says("Ctrl-C stops")
            self.url, self.port = re.search(r"(http://127.0.0.1:(\d+))", process.read()[1]).groups()
            self.process = process

    shell.env["PERDURE_TOKEN"] = "the-token-of-the-owner"
    served = Served()
    await served.start()
    return served


@pytest.fixture
def remote(shell, gateway):
    return lambda agent, *more: shell.terminal("chat", agent, "--gateway", gateway.url, *more)


@pytest.fixture(params=["local", "remote"])
def chat(request):
    return request.getfixturevalue(request.param)


def lines(terminal):
    """What is left on the screen and above it, after the redrawing."""
    rows = [""]
    for piece in re.split(r"(\n|\x1b\[1A|\x1b\[2K)", terminal.raw):
        if piece == "\n":
            rows.append("")
        elif piece == "\x1b[1A":
            rows.pop()
        else:
            rows[-1] = "" if piece == "\x1b[2K" else rows[-1] + REDRAW.sub("", piece).replace("\r", "")
    return rows


async def quit(terminal):
    await terminal.says(PROMPT)
    terminal.type(CTRL_D)
    assert await terminal.code() == 0


@pytest.mark.slow
async def test_a_thread_is_picked_up_with_its_last_messages(chat):
    first = chat("echo")
    await first.answer(PROMPT, "one")
    await first.says("You said: one")
    await quit(first)

    second = chat("echo", "--thread", first.screen.split()[-1])
    await second.says("> one\nYou said: one\n")
    await second.answer(PROMPT, "two")
    await second.says("You said: one | two")
    await second.answer(PROMPT, "/quit")
    assert await second.code() == 0


@pytest.mark.slow
async def test_an_attachment_that_is_left_out_is_noted_once(local):
    terminal = local("blind")
    await terminal.answer(PROMPT, "hi")
    await terminal.says("I see nothing.")
    await quit(terminal)
    assert terminal.screen.count("a.zip is left out") == 1


async def test_markdown_longer_than_the_screen_is_drawn_as_it_comes_and_left_once(shell, local):
    terminal = local("essayist")
    await terminal.answer(PROMPT, "hi")
    await terminal.says("step 59.")
    shell.go()
    await terminal.says("The end.")
    await quit(terminal)
    left = [line.strip() for line in lines(terminal) if line.strip()]
    steps = [f"• step {n}." for n in range(60)]
    assert left[2:65] == ["Plan", "A bold List<String>.", *steps, "The end."]
    assert "\x1b[1mbold" in terminal.raw


async def test_control_characters_stay_text_in_a_reply_and_in_the_history(local):
    for message in ("hi", None):
        terminal = local("rude", "--thread", "t")
        if message:
            await terminal.answer(PROMPT, message)
        await terminal.says("Over.")
        await quit(terminal)
        assert not re.search("[\x1b\x07\x9b\u202e]", REDRAW.sub("", terminal.raw))
        assert r"\x1b[2J" in terminal.screen and "\n".join(lines(terminal)).count(r"\u202e") == 2


async def test_ctrl_c_cancels_the_run_and_the_chat_goes_on(shell, chat):
    terminal = chat("halting")
    await terminal.answer(PROMPT, "hi")
    await terminal.says("First half,")
    terminal.type(CTRL_C)
    await terminal.says("The run is cancelled.")
    await terminal.says(PROMPT)
    terminal.type(CTRL_C)
    await terminal.says("ends the chat")
    shell.go()
    await terminal.answer(PROMPT, "again")
    await terminal.says("second half.")
    await quit(terminal)
    async with shell.connect() as rt:
        assert [state.status for state in await rt.runs()] == ["completed", "cancelled"]


@pytest.mark.slow
async def test_a_request_that_holds_up_a_thread_is_asked_when_it_is_picked_up(shell, chat):
    first = chat("support", "--thread", "t")
    await first.answer(PROMPT, "my money")
    await first.answer(APPROVE, "l")
    await quit(first)

    second = chat("support", "--thread", "t")
    await second.says("> my money")
    await second.says("refund(cents=900)")
    await second.answer(APPROVE, "l")
    await second.answer(PROMPT, "and again")
    await second.says("queued behind")
    await second.answer(APPROVE, "y")
    await second.says("Result: refunded 900")
    await second.answer(APPROVE, "n")
    await second.answer("(optional): ", "Once.")
    await second.says("Result: ")
    await second.answer(PROMPT, "a third time")
    await second.says(APPROVE)
    second.type(CTRL_C)
    await second.says("The run is cancelled.")
    await quit(second)
    assert shell.effects == ["refund 900"] and second.screen.count("my money") == 1


async def test_a_question_is_asked_until_its_answer_fits(chat):
    terminal = chat("curious")
    await terminal.answer(PROMPT, "pears")
    await terminal.answer("later): ", "many")
    await terminal.answer("later): ", "21")
    await terminal.says("42 pears")


async def test_a_doubt_is_settled(chat):
    terminal = chat("mailer")
    await terminal.answer(PROMPT, "hi")
    await terminal.answer(DOUBT, "d")
    await terminal.answer("optional): ", "it arrived")
    await terminal.says("Result: it arrived")


async def test_a_failed_run_is_told_and_can_be_retried(shell, chat):
    terminal = chat("fragile")
    await terminal.answer(PROMPT, "hi")
    await terminal.says("The key is wrong.")
    shell.go()
    await terminal.answer(PROMPT, "/retry")
    await terminal.says("Mended.")


async def test_text_of_a_failed_attempt_is_marked_as_void(shell, local):
    terminal = local("stumbling")
    await terminal.answer(PROMPT, "hi")
    await terminal.says("Wrong start")
    shell.go()
    await terminal.says("does not count")
    await terminal.says("Right answer.")


async def test_a_second_ctrl_c_stops_waiting_for_a_once_tool_and_sigterm_ends_the_chat(shell, local):
    terminal = local("cashier")
    await terminal.answer(PROMPT, "hi")
    await eventually(lambda: shell.effects)
    terminal.type(CTRL_C)
    await terminal.says("Cancelling")
    terminal.type(CTRL_C)
    await terminal.says(PROMPT)
    shell.go()
    terminal.type("\n")
    await terminal.says("charge -> charged")
    await terminal.says(PROMPT)
    terminal.popen.send_signal(signal.SIGTERM)
    assert await terminal.code() == 143


async def test_a_ctrl_c_at_the_instant_of_the_word_cancelling_loses_neither_chat_nor_cancel(shell):
    (shell.folder / "hasty.py").write_text(HASTY.format(words="Cancelling", signal="SIGINT"))
    terminal = shell.terminal("chat", "hasty.py:cashier")
    await terminal.answer(PROMPT, "hi")
    await eventually(lambda: shell.effects)
    terminal.type(CTRL_C)
    await terminal.says("Cancelling")
    await terminal.says(PROMPT)
    shell.go()
    terminal.type("\n")
    await terminal.says("The run is cancelled.")
    await quit(terminal)
    assert "Enter takes up" in terminal.screen


@pytest.mark.parametrize(
    ("storing", "end"),
    [("cancel(self, id)", "cancelled"), ("asyncio.Event().wait()", "completed")],
    ids=["stored", "never answered"],
)
@pytest.mark.slow
async def test_a_double_tap_on_ctrl_c_cancels_the_run_or_says_that_it_may_not_have(shell, storing, end):
    (shell.folder / "hasty.py").write_text(DOUBLE_TAP.format(storing=storing))
    terminal = shell.terminal("chat", "hasty.py:cashier")
    await terminal.answer(PROMPT, "hi")
    await eventually(lambda: shell.effects)
    terminal.type(CTRL_C)
    await terminal.says(PROMPT)
    shell.go()
    terminal.type("\n")
    await quit(terminal)
    assert ("may not be cancelled" in terminal.screen) == (end == "completed")
    async with shell.connect() as rt:
        assert [state.status for state in await rt.runs()] == [end]


async def test_a_sigterm_between_two_prompts_ends_the_chat_in_good_order(shell):
    (shell.folder / "hasty.py").write_text(HASTY.format(words="/retry", signal="SIGTERM"))
    terminal = shell.terminal("chat", "hasty.py:cashier")
    await terminal.answer(PROMPT, "/help")
    await terminal.says("To pick this conversation up again")
    assert await terminal.code() == 143


async def test_a_paste_is_one_message_however_long_its_lines(shell, local):
    pasted = "x" * 5000 + "\n  two\n/quit"
    terminal = local("echo", "--thread", "t")
    await terminal.says(PROMPT)
    await terminal.paste(pasted)
    terminal.type("\r")
    await terminal.says("You said")
    await quit(terminal)
    async with shell.connect() as rt:
        assert [each.text for each in await rt.history("echo", "t")][::2] == [pasted]


async def test_a_line_can_be_edited_and_recalled_and_bytes_that_are_no_text_are_replaced(shell, local):
    left, up, backspace = "\x1b[D", "\x1b[A", "\x7f"
    terminal = local("echo", "--thread", "t")
    await terminal.answer(PROMPT, f"caé日{backspace}{left}f")
    await terminal.says("You said")
    await terminal.says(PROMPT)
    terminal.type(up)
    await eventually(lambda: "café" in terminal.drawn.rpartition("\x1b[?2004h")[2])
    terminal.type(" \udcff!\r")
    await terminal.says("You said")
    await quit(terminal)
    async with shell.connect() as rt:
        assert [each.text for each in await rt.history("echo", "t")][::2] == ["café", "café \ufffd!"]


async def test_keys_that_follow_a_message_or_a_ctrl_c_approve_nothing(shell, local):
    terminal = local("support")
    await terminal.answer(PROMPT, "hi\ny\ny")
    await terminal.answer(APPROVE, f"{CTRL_C}y")
    await terminal.says("The run is cancelled.")
    await quit(terminal)
    assert shell.effects == []


async def test_sigterm_at_a_prompt_leaves_the_terminal_as_it_was(local):
    terminal = local("echo")
    await terminal.says(PROMPT)
    assert not terminal.is_restored
    terminal.popen.send_signal(signal.SIGTERM)
    assert await terminal.code() == 143
    assert terminal.is_restored


async def test_a_terminal_without_cursor_movement_can_chat(shell, local):
    shell.env["TERM"] = "dumb"
    terminal = local("echo")
    await terminal.answer("> ", "one")
    await terminal.says("You said: one")
    await terminal.answer("> ", "/quit")
    assert await terminal.code() == 0
    assert not re.search(r"\x1b\[\d*[A-DJK]", terminal.drawn)


async def test_a_change_plan_is_a_coloured_diff_without_its_arguments(shell, local):
    def check(terminal):
        assert "\x1b[32m+line 19\x1b[0m" in terminal.raw and "\x1b[32m+++ b/other" in terminal.raw
        assert "\x1b[1m+++ b/notes.txt" in terminal.raw and "\x1b[2J" not in terminal.raw
        assert "propose_changes(changes=<" in terminal.screen and '"content"' not in terminal.screen

    running = shell.terminal("run", "talk.py:writer", "hi", "--thread", "t")
    await running.answer(APPROVE, "l")
    assert await running.code() == 3
    check(running)
    listing = shell.terminal("requests")
    assert await listing.code() == 0
    check(listing)
    chatting = local("writer", "--thread", "t")
    await chatting.says(APPROVE)
    check(chatting)
    chatting.type("y\n")
    await chatting.says("Written.")
    assert (shell.folder / "notes.txt").read_text().startswith("line 0\n")


async def test_mistakes_are_refused_before_the_chat_begins(shell):
    await shell.refused(
        2,
        {
            "chat": "Name one agent",
            "chat talk.py:echo": "needs a terminal",
            "chat echo --gateway http://127.0.0.1:1 --tenant acme": "names the tenant",
        },
    )


async def test_a_user_waits_for_an_owner_and_is_shown_no_arguments(shell, remote):
    async with shell.connect() as rt:
        shell.env["PERDURE_TOKEN"], _ = await Gateway(rt).tokens.issue(Identity("default", Caller("bob")))
        terminal = remote("support")
        await terminal.answer(PROMPT, "hi")
        await terminal.says("is for an owner to settle")
        await rt.approve((await rt.requests())[0].id)
    await terminal.says("Result: refunded")
    await quit(terminal)
    assert "cents" not in terminal.screen


@pytest.mark.slow
async def test_a_reply_goes_on_when_the_gateway_comes_back(shell, gateway, remote):
    terminal = remote("halting")
    await terminal.answer(PROMPT, "hi")
    await terminal.says("First half,")
    gateway.process.popen.kill()
    await gateway.process.done()
    shell.go()
    await gateway.start()
    await terminal.says("First half, second half.")
    await quit(terminal)


async def test_a_wrong_token_agent_or_address_ends_the_chat_at_once(shell, gateway, remote):
    cases = [
        (remote("nobody"), 2, "Its agents are: "),
        (shell.terminal("chat", "echo", "--gateway", "localhost"), 2, "no gateway's URL"),
    ]
    shell.env["PERDURE_TOKEN"] = "wrong"
    for terminal, code, words in [*cases, (remote("echo"), 1, "token is wrong")]:
        assert await terminal.code() == code and words in terminal.screen


async def test_help_lists_the_commands_and_starts_no_run(shell):
    terminal = shell.terminal("chat", "shop.py:echo")
    await terminal.says("/help")
    await terminal.answer(PROMPT, "/help")
    await terminal.says("/retry")
    await quit(terminal)
    async with shell.connect() as rt:
        assert not await rt.runs()
