"""One call that several people must approve."""

import signal
import subprocess
import sys

import pytest

import perdure
from perdure import Approval, Caller, ConfigError, NotAllowed
from tests.engine.test_approvals import refunder

TWO_MANAGERS = Approval(to="role:manager", count=2)
TWO_ROLES = [Approval(to="role:manager"), Approval(to="role:finance")]
ANN, BOB, CY = (Caller(name, roles=["manager", "finance"]) for name in ("ann", "bob", "cy"))


def connect(agent, **options):
    return perdure.connect("memory://", agents=[agent], settings={"keep_parked": 0}, **options)


async def next_request(run):
    [request] = (await run.wait()).requests
    return request


@pytest.mark.parametrize(
    ("rule", "policy"),
    [
        (TWO_MANAGERS, ()),
        (TWO_ROLES, ()),
        (lambda order, cents: TWO_ROLES, ()),
        (Approval(to="role:manager"), lambda action: TWO_MANAGERS),
    ],
)
async def test_two_people_must_agree_and_neither_is_the_caller(rule, policy):
    agent, refunds = refunder(rule)
    async with connect(agent, policy=policy) as rt:
        run = await rt.start(agent, "go", caller=ANN)
        first = await next_request(run)
        assert (first.approved_by, first.excluded) == ((), ("ann",))
        for _ in range(2):  # a double click is one approval
            await rt.approve(first.id, by=BOB)
        second = await next_request(run)
        assert (second.approved_by, second.excluded, refunds) == (("bob",), ("ann", "bob"), [])
        for caller in (ANN, BOB):
            with pytest.raises(NotAllowed):
                await rt.approve(second.id, by=caller)
        await rt.approve(second.id, by=CY)
        assert (await run.result(), refunds) == ("refunded 42", [("42", 500)])


async def test_after_an_edit_the_first_approver_is_asked_again_and_told_why():
    agent, refunds = refunder(TWO_MANAGERS)
    async with connect(agent) as rt:
        run = await rt.start(agent, "go", caller=ANN)
        await rt.approve((await next_request(run)).id, by=BOB)
        await rt.approve((await next_request(run)).id, by=CY, arguments={"cents": 900})
        again = await next_request(run)
        assert (again.prompt, again.approved_by, refunds) == ("cy changed the arguments.", ("cy",), [])
        await rt.approve(again.id, by=BOB)
        await run.result()
    assert refunds == [("42", 900)]


@pytest.mark.parametrize(
    "options", [{"count": 2}, {"to": "bob", "count": 2}, {"to": "role:a", "count": 0}, {"count": True}]
)
def test_a_count_that_cannot_be_met_is_refused(options):
    with pytest.raises(ConfigError, match="count="):
        Approval(**options)


@pytest.mark.parametrize("rule", [[], ["role:manager"]])
def test_a_list_that_guards_nothing_is_refused(rule):
    with pytest.raises(ConfigError, match="a list of them"):
        refunder(rule)


APPROVES_AND_DIES = """
import asyncio, os, signal, sys, perdure
from tests.engine.test_several_approvers import ANN, BOB, TWO_MANAGERS, next_request, refunder

async def main(url, moment):
    agent, _ = refunder(TWO_MANAGERS)
    async with perdure.connect(url, agents=[agent]) as rt:
        run = await rt.start(agent, "go", id="r", caller=ANN)
        await rt.approve((await next_request(run)).id, by=BOB)
        if moment == "asked again":
            await next_request(run)
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["approved", "asked again"])
async def test_a_kill_neither_loses_the_first_approval_nor_counts_it_twice(moment, tmp_path, pytestconfig):
    url = f"sqlite:///{tmp_path}/runs.db"
    command = [sys.executable, "-c", APPROVES_AND_DIES, url, moment]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, timeout=60).returncode == -signal.SIGKILL
    agent, refunds = refunder(TWO_MANAGERS)
    async with perdure.connect(url, agents=[agent]) as rt:
        run = await rt.get("r")
        second = await next_request(run)
        assert (second.approved_by, refunds) == (("bob",), [])
        with pytest.raises(NotAllowed):
            await rt.approve(second.id, by=BOB)
        await rt.approve(second.id, by=CY)
        assert (await run.result(), refunds) == ("refunded 42", [("42", 500)])
