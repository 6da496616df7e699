"""A look-up cannot see a request that is on its way, so `reconcile`'s "not there" is not believed at once."""

import asyncio
import signal
import threading

import pytest

from perdure import Agent, NotExecuted, Retry, ToolContext, tool
from perdure.testing import call, settle
from tests.engine.test_loop import echoing
from tests.support.waiting import eventually, reaches


class Bank:
    def __init__(self):
        self.sent, self.booked, self.look_ups = [], [], 0

    def look_up(self, ctx):
        self.look_ups += 1
        if ctx.idempotency_key not in self.booked:
            raise NotExecuted
        return "found"

    def teller(self, pay, **options):
        paying = tool(name="pay", reconcile=self.look_up, **options)(pay)
        return Agent("a", model=echoing(call("pay")), tools=[paying], retries=Retry(initial=0))

    async def time_out_once(self, ctx: ToolContext):
        self.sent.append(ctx.idempotency_key)
        if len(self.sent) == 1:
            raise TimeoutError
        return "paid"


@pytest.mark.parametrize(("lands", "answer", "requests"), [(True, "found", 1), (False, "paid", 2)])
async def test_not_executed_is_believed_only_after_the_quiet_time(connect, clock, lands, answer, requests):
    bank = Bank()
    agent = bank.teller(bank.time_out_once)
    async with connect(agent, clock=clock) as rt:
        await rt.start(agent, "go", id="r")
        await settle(rt)
    async with connect(agent, clock=clock) as rt:
        run = await rt.get("r")
        await clock.advance(29)
        await settle(rt)
        state = await run.state()
        assert (state.status, state.requests, len(bank.sent)) == ("waiting", (), 1)
        assert "may still be on its way" in state.reason
        if lands:
            bank.booked += bank.sent
        await clock.advance(2)
        assert (await run.result(), len(bank.sent), len(set(bank.sent))) == (answer, requests, 1)


async def test_with_no_quiet_time_one_look_is_enough(connect):
    bank = Bank()
    async with connect(bank.teller(bank.time_out_once, quiet=0)) as rt:
        assert (await rt.run("a", "go"), bank.look_ups) == ("paid", 1)


async def test_a_thread_that_outlives_its_worker_is_not_repeated(connect, clock):
    bank, finish = Bank(), threading.Event()

    def pay(ctx: ToolContext):
        bank.sent.append(ctx.idempotency_key)
        finish.wait(60)
        bank.booked.append(ctx.idempotency_key)

    agent = bank.teller(pay, quiet=0)
    try:
        async with connect(agent, clock=clock, lease=0.5, settings={"drain": 0}) as rt:
            await rt.start(agent, "go", id="r")
            await eventually(lambda: bank.sent)
        async with connect(agent, clock=clock) as rt:
            run = await rt.get("r")
            await reaches(run, "waiting", "may still be on its way")
            await clock.advance(120)
            await settle(rt)
            assert (bank.look_ups > 1, len(bank.sent)) == (True, 1)
            finish.set()
            await eventually(lambda: bank.booked)
            await clock.advance(60)
            assert (await run.result(), len(bank.sent)) == ("found", 1)
    finally:
        finish.set()


async def test_a_person_is_asked_about_an_attempt_that_never_ends(connect, clock):
    bank, finish = Bank(), threading.Event()
    agent = bank.teller(lambda: finish.wait(60), timeout=0.01)
    async with connect(agent, clock=clock) as rt:
        try:
            run = await rt.start(agent, "go")
            await reaches(run, "waiting")
            await clock.advance(901)
            [doubt] = (await run.wait()).requests
            assert "may still be running" in doubt.prompt
        finally:
            finish.set()


@pytest.mark.slow
async def test_the_call_of_a_paused_worker_is_not_repeated_however_often_reconcile_misses_it(fleet, client):
    fleet.trap("entered", "r")
    await fleet.add(lease=1)
    run = await client.start("reconciled", "r")
    paused = await fleet.sprung("r")
    await fleet.stop(paused)
    await fleet.add(lease=1)
    await eventually(lambda: len(fleet.passed("looked", "r")) > 1 or fleet.passed("paid", "r"))
    fleet.release()
    paused.send_signal(signal.SIGCONT)
    async with asyncio.timeout(60):
        assert await run.result() == "Result: paid"
    assert fleet.passed("paid", "r") == [paused.pid]
