"""An upgrade from the first release, whose real processes have runs in flight."""

import asyncio
import os
import sys

import pytest

import perdure
from perdure import Allow, Deny
from tests.conftest import fresh_database, start_servers
from tests.release.upgrade import app
from tests.release.upgrade.first_release import old_process
from tests.support import markers
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, reaches

pytestmark = pytest.mark.slow

ORDERS = ["timer", "approval", "signal", "queued", "parent", "doubt", "inside"]
EVERYTHING = ["history", "schedule", *ORDERS]
BEGUN = ["timer", "approval", "signal", "parent", "child", "doubt", "inside"]
UPGRADED = "upgraded by a newer Perdure"

on_postgres = pytest.mark.parametrize("store", ["postgres"], indirect=True)


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return start_servers(request, request.param)


@pytest.fixture
async def url(store, tmp_path, monkeypatch):
    monkeypatch.setenv("BANK", str(tmp_path))
    (tmp_path / "ledger").touch()
    async with fresh_database(store, tmp_path, brand_new=True) as database:
        yield database["url"]


def upgraded(url, *, settings=None, **options):
    return perdure.connect(url, agents=app.AGENTS, settings=app.SETTINGS | (settings or {}), **options)


def confirm():
    """Let the `once` call of the run "inside" return."""
    (app.bank() / "confirmed").touch()


async def request_of(rt, run_id):
    [request] = await eventually(lambda: rt.requests(run_id=run_id))
    return request


async def say_it_was_paid(rt, run_id):
    doubt = await request_of(rt, run_id)
    assert doubt.kind == "doubt"
    await rt.resolve(doubt.id, "done", result=f"paid {run_id} 1")


async def check_completes(rt, run_id):
    assert await (await rt.get(run_id)).result() == [f"paid {run_id} 1", f"paid {run_id} 2"]


async def check_all_complete(rt, old):
    await say_it_was_paid(rt, "doubt")
    await rt.approve((await request_of(rt, "approval")).id)
    [child] = await rt.runs(parent="parent")
    for run_id in ("signal", child.id):
        await (await rt.get(run_id)).signal("go", None)
    for run_id in ORDERS:
        await check_completes(rt, run_id)

    async def fired():
        return (await rt.schedules())[0].last_run_id

    await reaches(await rt.get(await eventually(fired)), "completed")
    assert await rt.run(app.chat, "two", thread="history") == "one+one+two"
    assert (await rt.verify()).findings == ()

    by_old = [(f"{name} 1", old.pid) for name in BEGUN]
    by_new = [(f"{name} 1", os.getpid()) for name in ("queued", "schedule")]
    by_new += [(f"{name} 2", os.getpid()) for name in (*BEGUN, "queued", "schedule")]
    assert sorted(app.ledger()) == sorted(by_old + by_new)


async def test_the_runs_of_a_killed_worker_finish_and_each_payment_is_made_once(url):
    async with old_process(url, *EVERYTHING) as old:
        await old.kill()
    async with upgraded(url) as rt:
        await say_it_was_paid(rt, "inside")
        await check_all_complete(rt, old)


async def test_a_worker_that_is_left_running_only_reports_its_call_in_flight(url, store):
    async with old_process(url, *EVERYTHING) as old:
        async with upgraded(url, worker=False):
            await eventually(lambda: UPGRADED in old.log())
        assert "written by a newer Perdure" in await old.tries("connect")
        for command in ("approve", "signal", "cancel"):
            assert UPGRADED in await old.tries(command)
        for command in ("start", "schedule"):
            assert (UPGRADED if store == "postgres" else "column") in await old.tries(command)
        if store == "sqlite":  # on PostgreSQL it erases by the new rules
            assert "digest" in await old.tries("delete")
        async with upgraded(url) as rt:
            if store == "postgres":
                assert await old.tries("enqueue") == "done"
                assert await (await rt.get("enqueued")).result() == "late"
            assert (await request_of(rt, "inside")).kind == "doubt"
            confirm()  # nobody settles that doubt: the old worker's result does
            await check_all_complete(rt, old)
        assert await old.stop() == 0


async def test_an_old_worker_does_not_get_round_a_pause(url):
    async with old_process(url, "inside") as old:
        async with upgraded(url, worker=False) as rt:
            await rt.pause()
            confirm()
            run = await rt.get("inside")
            # With no other worker, the run is the old one's for the taking.
            await eventually(run.unread)
            await eventually(lambda: "cannot claim" in old.log())
        async with upgraded(url) as rt:

            async def is_held():
                return "pause" in (await (await rt.get("inside")).state()).reason.lower()

            await eventually(is_held)
            assert app.ledger() == [("inside 1", old.pid)]
            await rt.unpause()
            await check_completes(rt, "inside")
    assert app.ledger() == [("inside 1", old.pid), ("inside 2", os.getpid())]


@on_postgres
async def test_an_old_worker_does_not_get_round_a_recorded_policy(url):
    def no_second_payment(action):
        return Deny("One is enough.") if action.arguments["what"] == "inside 2" else Allow()

    async with old_process(url, "inside") as old, upgraded(url, policy=no_second_payment) as rt:
        confirm()
        with pytest.raises(perdure.RunFailed, match="One is enough"):
            await (await rt.get("inside")).result()
    assert app.ledger() == [("inside 1", old.pid)]


@on_postgres
async def test_an_old_worker_does_not_get_round_a_restore_hold(url):
    async with old_process(url, "inside") as old:
        command = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "perdure", "restored", "--url", url, cwd=ROOT
        )
        assert await command.wait() == 0
        confirm()
        async with upgraded(url) as rt:

            async def held():
                return [each for each in await rt.requests() if each.arguments == {"what": "inside 2"}]

            [doubt] = await eventually(held)
            assert app.ledger() == [("inside 1", old.pid)]
            await rt.resolve(doubt.id, "retry")
            await check_completes(rt, "inside")
    assert app.ledger() == [("inside 1", old.pid), ("inside 2", os.getpid())]


@on_postgres
async def test_an_old_worker_writes_no_plain_text_into_a_sealed_database(url):
    sealed = {"encryption_key": "0123456789abcdef" * 4}
    async with old_process(url, "inside") as old, upgraded(url, settings=sealed) as rt:
        confirm()
        await eventually(lambda: "encryption_key" in old.log())
        await say_it_was_paid(rt, "inside")
        await check_completes(rt, "inside")
        assert markers.holding(await markers.tables(url), "paid inside") == []
    assert app.ledger() == [("inside 1", old.pid), ("inside 2", os.getpid())]
