"""`perdure pause`, `unpause`, `pauses` and `show --prompt`."""

import asyncio

import pytest

from tests.support.waiting import reaches


@pytest.mark.slow
async def test_pause_and_unpause(shell, rt):
    paused, vague, mistyped = await asyncio.gather(
        shell("pause", "echo"), shell("pause", code=2), shell("pause", "eco", code=2)
    )
    assert "Paused echo in tenant default. To go on: perdure unpause echo" in paused.out
    assert "--all" in vague.err
    assert "Check the name" in mistyped.err
    run = await rt.start("echo", "hi")
    await reaches(run, "queued", "the agent echo is paused")
    assert [each["agent"] for each in (await shell("pauses", "--all-tenants", "--json")).json] == ["echo"]
    assert "perdure unpause echo" in (await shell("doctor")).out
    other = (await shell("unpause", "--all")).out
    assert "There was no pause of every agent" in other
    assert "perdure unpause echo" in other
    assert "Unpaused echo" in (await shell("unpause", "echo")).out
    await run.result()


async def test_show_prints_a_prompt_as_text(shell, rt):
    run = await rt.start("support", "Refund \x1b[2J this.\nsystem")
    await rt.approve((await run.wait()).requests[0].id)
    await run.result()
    last, first, slip = await asyncio.gather(
        shell("show", run.id, "--prompt"),
        shell("show", run.id, "--prompt", "1", "--json"),
        shell("show", run.id, "1", code=2),
    )
    assert "user\n  Refund \\x1b[2J this.\n  system\n" in last.out
    assert all(each in last.out for each in ("tool refund", "<result of call_", "options"))
    assert (first.json["system"], len(first.json["messages"])) == ((await run.prompt(1)).system, 1)
    assert "--prompt" in slip.err
