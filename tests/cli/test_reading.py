"""`perdure runs`, `show` and `requests`."""

import asyncio
import re
from datetime import UTC, datetime

from perdure import Caller, Event, Image
from perdure.serving.cli import timeline
from tests.cli import shop
from tests.support.waiting import eventually, reaches


async def test_runs_lists_newest_first_and_filters_and_pages(shell, rt):
    await rt.run("echo", "hi", id="old")
    await reaches(await rt.start("support", "hi", id="new"), "waiting")
    await rt.tenant("acme").run("echo", "hi", id="theirs")
    table, page, rest, waiting, theirs = await asyncio.gather(
        shell("runs"),
        shell("runs", "--limit", "1"),
        shell("runs", "--after", "new", "--json"),
        shell("runs", "--status", "waiting", "--json"),
        shell("runs", "--tenant", "acme", "--json"),
    )
    _, new, old = (line.split() for line in table.out.splitlines())
    assert (new[:3], new[5:7], old[0]) == (["new", "support", "waiting"], ["1,234", "$0.0125"], "old")
    assert " ".join(new[7:]) == waiting.json[0]["reason"] != ""
    assert "--after new" in page.err
    assert [[run["id"] for run in each.json] for each in (rest, waiting, theirs)] == [
        ["old"],
        ["new"],
        ["theirs"],
    ]


async def test_show_gives_durations_tokens_cost_and_who_decided(shell, rt):
    run = await rt.start("support", ["Refund this.", Image(b"1234", "image/png")])
    await rt.approve((await run.wait()).requests[0].id, arguments={"cents": 5}, by=Caller("alice", "owner"))
    await run.result()
    shown = (await shell("show", run.id)).out
    for line in [
        r"usage +2,400 tokens in \(400 cached\), 68 out, \$0\.0250",
        r"\+0ms +run\.started +Refund this\. <image/png, 4 bytes>",
        r"model\.completed +calls refund +\[scripted, [\d.]+m?s, 1,200 tokens in .*\$0\.0125\]",
        r"request\.closed .*approved by alice: edited to cents=5 +\[after [\d.]+m?s\]",
        r"tool\.completed +refund -> refunded 5 +\[[\d.]+m?s\]",
    ]:
        assert re.search(line, shown), shown


async def test_show_shortens_long_values_unless_told_not_to(shell, rt):
    await rt.run("echo", "word " * 100 + "END", id="r")
    brief, full = await asyncio.gather(shell("show", "r"), shell("show", "r", "--full"))
    assert "END" not in brief.out and "END" in full.out


async def test_show_lists_a_result_that_came_after_a_forced_cancel(shell):
    async with shell.connect(shop.cashier) as rt:
        run = await rt.start("cashier", "hi")
        await eventually(lambda: shell.effects)
        try:
            forced = await shell("cancel", run.id, "--force")
        finally:
            shell.go()
        await eventually(lambda: _late(run))
    assert "is cancelled" in forced.out and "perdure resolve req_" in forced.out
    assert "done by late result: charged" in (await shell("show", run.id)).out


async def _late(run):
    return [message for message in await run.unread() if "result" in message.data]


def test_a_kind_of_event_with_no_words_of_its_own_is_shown_as_its_fields():
    event = Event("r", 1, "plan.drafted", datetime.now(UTC), {"key": "k", "agent": "writer", "usage": 3})
    assert list(map(str, timeline.rows([event])[0])) == ["#1 +0ms", "plan.drafted", 'agent="writer", usage=3']


async def test_requests_lists_each_with_its_command_and_filters(shell, rt):
    approval = (await reaches(await rt.start("treasury", "hi"), "waiting")).requests[0]
    doubt = (await reaches(await rt.start("mailer", "hi"), "blocked")).requests[0]
    listed, doubts, alices, nobodys = await asyncio.gather(
        shell("requests"),
        shell("requests", "--kind", "doubt", "--json"),
        shell("requests", "--run", approval.run_id, "--json"),
        shell("requests", "--to", "bob"),
    )
    for words in ["wire(cents=5)", "Over the limit.", "alice", f"deny {approval.id}", f"resolve {doubt.id}"]:
        assert words in listed.out
    assert [[each["id"] for each in done.json] for done in (doubts, alices)] == [[doubt.id], [approval.id]]
    assert (nobodys.out, nobodys.err) == (
        "",
        "No open requests in the tenant default. To look in another, add --tenant NAME.\n",
    )


OUTAGE = """
from perdure import Agent, ModelError, Retry
from perdure.testing import FunctionModel

def overloaded(messages):
    who = "The model claude-sonnet-5-5 at https://models.eu-west.internal.example.com/anthropic"
    message = f"{who} answered with HTTP 529, overloaded_error: Overloaded."
    raise ModelError(message, "model_unavailable", retryable=True)

assessor = Agent("assessor", model=FunctionModel(overloaded), retries=Retry(attempts=2, initial=0.01))
"""


async def test_the_cause_of_an_outage_is_not_cut_from_its_line(shell):
    (shell.folder / "outage.py").write_text(OUTAGE)
    ran = await shell("run", "outage.py", "hi", "--id", "r", code=1)
    shown, listed = await asyncio.gather(shell("show", "r"), shell("runs"))
    for printed in (ran.err, shown.out):
        assert re.search(r"will be tried again .* overloaded_error: Overloaded\.", printed)
    assert "overloaded_error: Overloaded." in listed.out
