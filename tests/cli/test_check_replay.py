"""`perdure check-replay` and `perdure tenants`."""

import sqlite3
from contextlib import closing

import pytest

from perdure.testing import settle
from tests.support.waiting import kinds, reaches

CLAIMS = """
from perdure import Context, tool, workflow

print("importing")

@tool(effect="read")
async def look(at: str) -> None: ...

@workflow
async def claim(ctx: Context) -> None:
    print("replaying")
    await ctx.call(look, {at!r})
    await ctx.receive("paid")
"""


def written(shell, name, at):
    source, names = CLAIMS.format(at=at), {"__name__": name}
    (shell.folder / f"{name}.py").write_text(source)
    exec(source, names)
    return names["claim"]


@pytest.mark.slow
async def test_a_deploy_that_would_block_a_run_of_any_tenant_fails_the_check(shell, caplog):
    old, new = written(shell, "old", "a"), written(shell, "new", "b")
    async with shell.connect(old) as rt:
        run = await rt.tenant("acme corp").start(old, id="C-1")
        await settle(rt)
    async with shell.connect() as rt:
        await rt.tenant("shop").start("other")
        run = await rt.tenant("acme corp").get("C-1")
        before = await kinds(run)
        assert (await shell("tenants")).out == "acme corp\nshop\n"
        assert (await shell("tenants", "--json")).json == ["acme corp", "shop"]

        fits = await shell("check-replay", "old.py")
        assert fits.out == "Replayed 1 unfinished run of all tenants: 0 would be blocked.\n"
        assert "Not checked: 1 unfinished run of other" in fits.err
        advice = (await shell("check-replay", "new.py", code=1)).suggested("show")
        assert "waiting" in (await shell(*advice)).out
        report = (await shell("check-replay", "new.py", "--json", code=1)).json
        assert [(each["tenant"], each["run_id"]) for each in report["diverged"]] == [("acme corp", "C-1")]
        assert (report["ok"], report["checked"], report["unchecked"]) == (False, 1, {"other": 1})
        assert "Replayed 0" in (await shell("check-replay", "new.py", "--tenant", "shop")).out
        assert await kinds(run) == before

    # Deployed all the same, it blocks the run, and each command that is advised names the tenant.
    async with shell.connect(new) as rt:
        run = await rt.tenant("acme corp").get("C-1")
        await run.signal("paid")
        await reaches(run, "blocked", "perdure cancel C-1 --tenant 'acme corp' --force")
        [problem] = [
            each for each in (await shell("doctor", "--json", code=1)).json if "C-1" in each["detail"]
        ]
        assert problem["level"] == "problem"
        assert "could replay C-1 (tenant acme corp)" in problem["detail"]
    assert "perdure show C-1 --tenant 'acme corp'" in caplog.text


async def test_the_check_makes_and_migrates_no_database(shell):
    await shell.refused(2, {"check-replay shop.py": "no database", "tenants": "no database"})
    path = shell.folder / "empty.db"
    path.touch()
    await shell.refused(2, {f"check-replay shop.py --url sqlite:///{path}": "perdure migrate"})
    with closing(sqlite3.connect(path)) as db:
        assert not db.execute("SELECT name FROM sqlite_master").fetchall()
