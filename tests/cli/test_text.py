"""What users and models wrote stays text."""

import asyncio

import pytest

from tests.cli.shop import NASTY
from tests.support.waiting import reaches


def assert_inert(screen):
    assert "[bold red]x[/] [/oops] :smile:" in screen
    assert "\\ud800" in screen and "\\u202e" in screen
    assert not set(screen) & set("\x1b\x07\x9b\r\u202e")


async def test_an_approval_and_a_streamed_answer_cannot_drive_the_terminal(shell):
    terminal = shell.terminal("run", "shop.py:nasty", "hi")
    await terminal.answer("[l]ater: ", "y")
    assert await terminal.code() == 0
    for part in terminal.screen.split("Result: "):
        assert_inert(part)


async def test_listings_escape_text_and_json_keeps_it_exactly(shell, rt):
    await reaches(await rt.start("nasty", NASTY, id="[/r]"), "waiting")
    shown, listed, runs, document = await asyncio.gather(
        shell("show", "[/r]"), shell("requests"), shell("runs"), shell("show", "[/r]", "--json")
    )
    assert_inert(shown.out)
    assert_inert(listed.out)
    assert "[/r]" in runs.out
    assert document.json["events"][0]["data"]["input"] == NASTY


@pytest.mark.slow
async def test_an_encoding_that_lacks_a_character_does_not_crash_the_command(shell):
    shell.env["PYTHONIOENCODING"] = "ascii"
    assert (await shell("run", "shop.py:echo", b"caf\xc3\xa9 \xff")).out == "You said: caf\\xe9 \\udcff\n"
