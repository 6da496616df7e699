"""The commands on workflows and trees of runs."""

import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from perdure.agents.values import schema_of
from perdure.kernel.messaging.events import EventKind
from perdure.serving.cli import answers, timeline
from tests.cli import team
from tests.support.waiting import reaches


@pytest.fixture(autouse=True)
def _team_file(shell):
    shutil.copy(team.__file__, shell.folder)


async def test_a_workflow_takes_json_and_a_wrong_input_is_explained(shell):
    assert (await shell("run", "team.py:total", '{"item": "pen", "count": 4}')).out == "8\n"
    mistakes = {
        "run team.py:total {": "not JSON",
        "run team.py:total": "needs an input",
        "run team.py:pair 1": "no input",
    }
    await shell.refused(2, mistakes)


async def test_questions_of_the_whole_tree_are_asked_on_a_terminal(shell):
    terminal = shell.terminal("run", "team.py:office")
    await terminal.says("[clerk] stamp -> <Code?>")
    await terminal.answer("later): ", "42")
    await terminal.says("expects  integer")
    await terminal.answer("later): ", "many")
    await terminal.answer("later): ", "7")
    assert await terminal.code() == 0
    assert '["<42>", 7]' in terminal.screen


@pytest.mark.slow
async def test_an_answered_child_goes_on_though_its_sibling_still_waits(shell):
    paused = await shell("run", "team.py:pair", "--id", "r", code=3)
    assert paused.err.count("expects  text") == 2
    for _ in range(2):
        await shell(*paused.suggested("answer")[:2], "42", "--by", "alice", "--owner")
    assert "stamp -> <42>" in (await shell(*paused.suggested("run"), code=3)).err
    children = (await shell("show", "r", "--json")).json["children"]
    assert sorted(each["status"] for each in children) == ["completed", "waiting"]
    header, *rows = (await shell("runs")).out.splitlines()
    assert [row[header.index("CHILD OF") :].split()[0] for row in rows[:2]] == ["r", "r"]


@pytest.mark.slow
async def test_signals_carry_json_or_text_and_an_id_counts_once(shell):
    process = shell.start("run", "team.py:listener", "--id", "r")
    await process.says("waits for the signal news")
    for words in [("[1]", "--id", "a"), ("[1]", "--id", "a"), ("hello",), ()]:
        await shell("signal", "r", "news", *words)
    assert (await process.done()).out == '[[1], "hello", null]\n'
    await shell.refused(6, {"signal r news": "was not delivered"})


@pytest.mark.slow
async def test_show_keeps_a_wide_tree_and_a_long_life_short(shell):
    async with shell.connect(team.crowd, team.total, team.monitor) as rt:
        await rt.run("crowd", 30, id="wide")
        await rt.run("monitor", 210, id="long")
    wide, long = (await shell("show", "wide")).out, (await shell("show", "long")).out
    assert re.search(r"├─ \S+ +total +failed .*Too few", wide) and re.search("└─ 10 more +10 completed", wide)
    assert "restarted 210 times" in long and "112 more events" in long and "run.completed" in long
    assert (await shell("show", "wide", "--full")).out.count("─ run_") == 30


async def test_doctor_counts_dead_letters_and_lists_overdue_schedules(shell):
    async with shell.connect() as rt:
        run = await rt.start("listener")
        await run.signal("news")
        await run.cancel(force=True)
        await rt.schedule("yearly", "listener", cron="0 0 1 1 *")
    assert "1 dead letter," in (await shell("doctor")).out
    with closing(sqlite3.connect(shell.folder / ".perdure/perdure.db")) as db, db:
        [table] = db.execute(
            "select name from sqlite_master where type = 'table' and sql like '%shelf%'"
        ).fetchone()
        db.execute(f"update {table} set due = 1000")
    assert "yearly was due at" in (await shell("doctor", code=1)).out


def test_every_kind_of_stored_event_has_words():
    assert set(EventKind) - set(timeline._DESCRIPTIONS) == {"text.delta", "text.reset", "output.partial"}


def test_a_structured_answer_is_spelled_out():
    assert answers.expected(schema_of(list[team.Order])) == '[{"item": text, "count": integer}, ...]'


FLOWS = """from perdure import Context, workflow
@workflow
async def wrong(ctx: Context): await ctx.sleep("1d")
@workflow
async def orphan(ctx: Context): await ctx.call("scuot")
@workflow
async def child(ctx: Context): return await ctx.ask("Which?")
@workflow
async def parent(ctx: Context): return await ctx.call(child)
"""


async def test_run_says_where_the_code_raised_and_which_agent_it_lacks(shell):
    (shell.folder / "flows.py").write_text(FLOWS)
    assert "failed at flows.py:3 in wrong" in (await shell("run", "flows.py:wrong", code=1)).err
    await shell.start("run", "flows.py:orphan").says("has no agent scuot")


@pytest.mark.slow
async def test_run_stops_at_a_diverged_child_and_goes_on_with_matching_code(shell):
    file, command = shell.folder / "flows.py", ("run", "flows.py:parent", "--id", "r")
    file.write_text(FLOWS)
    await shell(*(await shell(*command, code=3)).suggested("answer")[:2], "this")
    file.write_text(FLOWS.replace("Which?", "Which one?"))
    said = (await shell(*command, code=3)).err
    assert "(child) is blocked" in said and "needs a person" not in said and "perdure resume" not in said
    file.write_text(FLOWS)
    assert (await shell(*command)).out == "this\n"


async def test_a_signal_that_is_not_awaited_is_told_what_is(shell):
    async with shell.connect(team.listener) as rt:
        await reaches(await rt.start("listener", id="r"), "waiting", "news")
        assert "waiting for the signal news" in (await shell("signal", "r", "new")).out
        await reaches(await rt.get("r"), "waiting", "news")
        assert "waiting for" not in (await shell("signal", "r", "news")).out
