"""A tired person who is on call is told what happened, and where to look."""

import pytest

import perdure
from perdure import Agent, Context, workflow
from perdure.testing import ScriptedModel

clerk = Agent("clerk", model=ScriptedModel(["Fine."]))


@workflow
async def settle(ctx: Context) -> None:
    await ctx.call(clerk, "Judge.")
    raise KeyError("iban")


@pytest.fixture
async def acme(shell, tmp_path):
    """The only tenant with runs. Its run c1 has failed."""
    url = shell.env["PERDURE_URL"] = f"sqlite:///{tmp_path}/office.db"
    async with perdure.connect(url, agents=[settle, clerk]) as rt:
        await (await rt.tenant("acme").start(settle, id="c1")).wait()
        yield rt.tenant("acme")


@pytest.mark.slow
async def test_a_forgotten_tenant_is_pointed_out(shell, acme):
    hint = "The tenant default has no runs at all. These have: acme."
    assert "Nothing is paused in the tenant default" in (await shell("pauses")).err
    for words in (["stats"], ["resume", "--all"], ["pause", "clerk"]):
        assert hint in (await shell(*words)).err
    assert hint in (await shell("show", "c1", code=5)).err
    assert (await shell("stats", "--tenant", "acme")).err == ""
    assert "no run in the tenant acme" in (await shell("pause", "clerc", "--tenant", "acme", code=2)).err
    assert "No matching runs" in (await shell("runs", "--code", "KeyError", "--tenant", "acme")).err


@pytest.mark.slow
async def test_each_step_of_mending_a_workflow_says_how_things_stand(shell, acme):
    def typed(*words, code=0):
        return shell(*words, "--tenant", "acme", code=code)

    (child,) = await acme.runs(parent="c1")
    assert f"{child.id} (clerk)" in (await typed("show", "c1", "--prompt", code=2)).err

    (shell.folder / "office.py").write_text("import perdure\napp = perdure.App()\n")
    assert "office.py has no `redact`" in (await typed("record", "c1", "--app", "office.py")).err

    await (await (await acme.get("c1")).rewind(1, "c1b")).wait()
    assert "already failed" in (await typed("rewind", "c1", "--to", "1", "--id", "c1b")).out
    assert "c1 is skipped. It was rewound as c1b." in (await typed("resume", "--all", "--dry-run")).out

    await acme.pause("settle")
    assert "A pause holds it" in (await typed("resume", "c1b")).out
