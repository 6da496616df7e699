"""The filters, `--all` and `--all-tenants`."""

import pytest

from tests.governance.test_finding import AGENTS, asker, claim, world


@pytest.fixture
async def runs(shell):
    """Two tenants, each with a failed claim and an open question. No worker is left."""
    world.update(down=True, paid=[])
    async with shell.connect(*AGENTS) as rt:
        for tenant in ("acme", "zeta"):
            for agent in (claim, asker):
                run = await rt.tenant(tenant).start(agent, id=f"{tenant}-{agent.name}", metadata={"no": 7})
                await run.wait()


@pytest.mark.slow
async def test_runs_are_found_and_resumed_in_every_tenant(shell, runs):
    found = (await shell("runs", "--all-tenants", "--metadata", "no=7", "--status", "failed", "--json")).json
    assert [(each["tenant"], each["id"]) for each in found] == [
        ("zeta", "zeta-claim"),
        ("acme", "acme-claim"),
    ]
    assert "TENANT" in (await shell("runs", "--all-tenants", "--since", "2020-01-01")).out
    asked = (await shell("requests", "--all-tenants")).out
    assert "--tenant zeta" in asked and "no=7" in asked

    resume = ("resume", "--all", "--code", found[0]["code"], "--since", "2h")
    assert (await shell(*resume, "--tenant", "acme", "--dry-run")).out == "acme-claim\nWould resume 1 run.\n"
    for expected in ([["acme-claim"], ["zeta-claim"]], [[], []]):
        assert [each["done"] for each in (await shell(*resume, "--all-tenants", "--json")).json] == expected
    assert [each["ok"] for each in (await shell("verify", "--all-tenants", "--json")).json] == [True, True]


@pytest.mark.slow
async def test_a_terminal_is_shown_the_progress_of_a_cancel(shell, runs):
    terminal = shell.terminal("cancel", "--all", "--agent", "asker", "--force", "--tenant", "acme")
    await terminal.says("1/1")
    await terminal.says("Cancelled 1 run.")
    assert await terminal.code() == 0


@pytest.mark.slow
async def test_options_that_do_not_go_together_are_refused(shell, runs):
    mistakes = {
        "cancel --agent asker": "--all",
        "cancel acme-asker --dry-run": "not with an id",
        "cancel --all --since 2": "such as 2h",
        "cancel --all --metadata no": "KEY=VALUE",
        "resume acme-claim --all-tenants": "one tenant",
        "runs --all-tenants --tenant acme": "not both",
    }
    await shell.refused(2, mistakes)
