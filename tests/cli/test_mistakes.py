"""A user's mistake gets one line and an exit code."""

import sqlite3
import sys
from contextlib import closing
from importlib.metadata import version

import pytest


@pytest.mark.slow
async def test_the_module_is_the_same_command(shell):
    done = await shell("--version", command=[sys.executable, "-m", "perdure"])
    assert done.out == f"perdure {version('perdure')}\n"


async def test_an_agent_that_cannot_be_found_is_named(shell):
    (shell.folder / "empty.py").touch()
    await shell.refused(
        2,
        {
            "run missing.py hi": "There is no file missing.py",
            "worker no.such:agent": "There is no module no.such",
            "run 'what is this?' hi": "is no Python file or module",
            "run empty.py hi": "empty.py has no agent",
            "run shop.py hi": "Name one: shop.py:echo, ",
            "run shop.py:ecko hi": "Its agents are: echo, ",
            "run shop.py:NASTY hi": "is a str",
        },
    )
    assert not (shell.folder / ".perdure").exists()


async def test_a_file_that_fails_on_import_is_reported_with_its_line(shell):
    for name, source in {
        "raises": "import json\njson.loads('')",
        "syntax": "def (",
        "needs": "import not_installed",
        "exits": "raise SystemExit(0)",
    }.items():
        (shell.folder / f"{name}.py").write_text(source)
    await shell.refused(
        2,
        {
            "run raises.py hi": "(raises.py, line 2). JSONDecodeError",
            "run syntax.py hi": "(syntax.py, line 1)",
            "worker needs:agent": "No module named 'not_installed'",
            "worker exits.py": "SystemExit",
        },
    )


async def test_a_file_may_import_its_neighbours_and_have_the_name_of_a_loaded_module(shell):
    (shell.folder / "app").mkdir()
    (shell.folder / "shop.py").rename(shell.folder / "app" / "neighbour.py")
    (shell.folder / "app" / "json.py").write_text("from neighbour import echo\nalias = echo")
    assert (await shell("run", "app/json.py", "hi")).out == "You said: hi\n"


async def test_reading_never_creates_a_database(shell):
    (shell.folder / "perdure.toml").write_text('url = "sqlite:///configured.db"')
    await shell.refused(
        2,
        {
            "runs": f"no database at {shell.folder}/configured.db",
            "show r --url sqlite:///typo/runs.db": "no database at",
            "run shop.py:echo --id r": "no database at",
            "requests --url memory://": "lives in one process",
        },
    )
    assert {path.name for path in shell.folder.iterdir()} <= {"shop.py", "perdure.toml", "__pycache__"}


async def test_bad_settings_say_what_to_do(shell):
    await shell.refused(
        2,
        {
            "runs --url runs.db": "The URL has no scheme",
            "runs --url sqlite:///shop.py": "not a Perdure database",
            "run --model gpt hi": "provider:name",
            "run --model gpt:5 hi": "names no known provider",
            "run --model anthropic:any hi": "ANTHROPIC_API_KEY",
            "worker shop.py --concurrency 0": "concurrency",
        },
    )


async def test_arguments_that_do_not_fit_together_are_explained(shell):
    await shell.refused(
        2,
        {
            "run shop.py:echo": "a prompt are needed",
            "run shop.py:echo ' '": "The prompt is empty",
            "run shop.py hi --model a:b": "takes the place of an agent",
            "approve req_1 --arguments cents=5": "not a JSON object",
            "resolve req_1": "End with the outcome",
            "resolve done": "either the ids of doubts or --all",
            "resolve req_1 retry --result 1": "Leave --result out",
        },
    )


async def test_unknown_ids_and_reused_ones_have_their_own_codes(shell, rt):
    await rt.run("echo", "hi", id="r")
    await shell.refused(5, {"show r --tenant other": "has no run r", "deny req_1": "has no request req_1"})
    await shell.refused(
        6, {"run shop.py:echo other --id r": "another input", "run shop.py:judge --id r": "of the agent echo"}
    )


@pytest.mark.slow
async def test_a_damaged_event_is_named_with_the_way_to_check_it(shell):
    url = "sqlite:///edited.db"
    await shell("run", "shop.py:echo", "hi", "--id", "r", "--url", url)
    with closing(sqlite3.connect(shell.folder / "edited.db")) as db, db:
        db.execute("UPDATE events SET data = CAST('{oops' AS BLOB) WHERE seq = 2")
    await shell.refused(6, {f"show r --url {url}": "Event 2 of run r is damaged. See: perdure verify r"})


async def test_a_start_past_a_limit_is_refused_with_the_time_to_try_again(shell):
    (shell.folder / "perdure.toml").write_text("[limits.local]\ncaller_per_minute = 1")
    await shell("run", "shop.py:echo", "hi")
    await shell.refused(6, {"run shop.py:echo again": "Try again in"})
