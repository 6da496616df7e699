"""Workers that die. Most are real processes, really killed."""

import asyncio
import signal

import pytest

import perdure
from perdure import Agent, Context, ModelError, tool, workflow
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.log.events import RUN_RECOVERED
from perdure.kernel import Claim, Fence
from perdure.testing import FunctionModel, settle
from tests.support.waiting import eventually, kinds, logged, reaches

LEASE = 2
POINTS = ["model1", "gate", "entered", "paid", "uncommitted2", "model2"]


async def crash_everywhere(fleet, client, agent):
    """One run for each point, all on one worker, which is killed. Then another takes over."""
    first = await fleet.add(lease=LEASE)
    runs = {}
    # The trap that freezes the worker goes last.
    for point in sorted(POINTS, key=lambda point: point == "uncommitted2"):
        fleet.trap(point, point)
        run = runs[point] = await client.start(agent, point)
        await fleet.sprung(point)
        if committed := {"gate": "model.completed", "model2": "tool.completed"}.get(point):
            await eventually(lambda run=run, kind=committed: logged(run, kind))
    await fleet.kill(first)
    await fleet.add(lease=LEASE)
    states = {point: await run.wait() for point, run in runs.items()}
    for point, run in runs.items():
        events = await logged(run)
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert "run.recovered" in await kinds(run)
        # A model call is made again only if its reply was never committed.
        assert len(fleet.passed("model1", point)) == (2 if point == "model1" else 1)
    return runs, states


def payments(fleet):
    return {point: len(fleet.passed("paid", point)) for point in POINTS}


@pytest.mark.parametrize("effect", ["read", "idempotent"])
@pytest.mark.slow
async def test_a_repeatable_tool_runs_again_with_the_same_key_unless_its_result_was_committed(
    fleet, client, effect
):
    runs, _ = await crash_everywhere(fleet, client, effect)
    assert [await run.result() for run in runs.values()] == ["Result: paid"] * len(POINTS)
    # A read tool has no barrier, so its result is committed with the reply that the next call waits for.
    again = {"paid"} if effect == "read" else {"paid", "uncommitted2"}
    assert payments(fleet) == {point: 1 + (point in again) for point in POINTS}
    keys = {(run, name) for name, run, _ in fleet.notes() if name.startswith("key ")}
    assert len(keys) == len({key for _, key in keys}) == len(POINTS)


async def test_a_once_tool_never_runs_twice_and_an_interrupted_one_blocks_its_run(fleet, client):
    runs, states = await crash_everywhere(fleet, client, "once")
    blocked = {point for point, state in states.items() if state.status == "blocked"}
    assert blocked == {"entered", "paid", "uncommitted2"}
    assert {states[point].status for point in states.keys() - blocked} == {"completed"}
    doubts = {point: states[point].requests[0] for point in blocked}
    assert {(doubt.kind, doubt.tool) for doubt in doubts.values()} == {("doubt", "pay")}
    assert f"perdure resolve {doubts['paid'].id}" in states["paid"].reason

    await client.resolve([doubts["paid"].id, doubts["uncommitted2"].id], "done", result="paid")
    await client.resolve(doubts["entered"].id, "retry")
    assert [await run.result() for run in runs.values()] == ["Result: paid"] * len(POINTS)
    assert payments(fleet) == dict.fromkeys(POINTS, 1)


@pytest.mark.slow
async def test_reconcile_settles_every_crash_without_a_person(fleet, client):
    runs, _ = await crash_everywhere(fleet, client, "reconciled")
    assert [await run.result() for run in runs.values()] == ["Result: paid"] * len(POINTS)
    assert payments(fleet) == dict.fromkeys(POINTS, 1)


@pytest.mark.slow
async def test_an_approval_outlives_its_worker_and_can_be_granted_while_none_is_alive(fleet, client):
    worker = await fleet.add()
    run = await client.start("approved", "a")
    (request,) = (await run.wait()).requests
    await fleet.kill(worker)
    assert await client.requests() == [request]
    await client.approve(request.id)
    await fleet.add()
    assert await run.result() == "Result: paid"
    assert len(fleet.passed("model1", "a")) == len(fleet.passed("paid", "a")) == 1


@pytest.mark.slow
async def test_a_paused_worker_is_fenced_and_its_late_result_settles_the_doubt(fleet, client):
    fleet.trap("paid", "a")
    paused = await fleet.add(lease=LEASE)
    run = await client.start("once", "a")
    await fleet.sprung("a")
    await fleet.stop(paused)
    other = await fleet.add(lease=LEASE)
    await reaches(run, "blocked")
    fleet.release()
    paused.send_signal(signal.SIGCONT)
    assert await run.result() == "Result: paid"
    assert fleet.passed("paid", "a") == [paused.pid]
    (completed,) = await logged(run, "tool.completed")
    assert completed.data["by"] == "late result"
    assert await client.requests() == []
    assert paused.poll() is other.poll() is None


@pytest.mark.slow
async def test_a_result_that_comes_after_a_persons_decision_is_kept_and_settles_nothing(fleet, client):
    fleet.trap("paid", "a")
    paused = await fleet.add(lease=LEASE)
    run = await client.start("once", "a")
    await fleet.sprung("a")
    await fleet.stop(paused)
    await fleet.add(lease=LEASE)
    await client.resolve((await run.wait()).requests[0].id, "failed")
    answer = await run.result()
    fleet.release()
    paused.send_signal(signal.SIGCONT)
    (late,) = await eventually(run.unread)
    assert late.data["result"] == "paid"
    assert await run.result() == answer == "Result: Failed: A person found that the call failed."


@pytest.mark.slow
async def test_sigterm_lets_a_tool_finish_past_the_lease_and_leaves_no_doubt(fleet, client):
    fleet.trap("paid", "a")
    leaving = await fleet.add(lease=LEASE)
    run = await client.start("once", "a")
    await fleet.sprung("a")
    leaving.terminate()
    staying = await fleet.add(lease=LEASE)
    # What is tested is that time alone changes nothing, so time must pass.
    await asyncio.sleep(LEASE * 1.5)
    fleet.release()
    assert await run.result() == "Result: paid"
    assert await eventually(lambda: leaving.poll() is not None) and leaving.returncode == 0
    assert fleet.passed("model2", "a") == [staying.pid]
    assert not {"run.recovered", "request.opened"} & set(await kinds(run))


@pytest.mark.slow
async def test_a_run_that_keeps_killing_its_worker_is_blocked_and_spares_its_neighbour(fleet, client):
    fleet.trap("model1", "innocent")
    await fleet.add(lease=1)
    innocent = await client.start("read", "innocent")
    await fleet.sprung("innocent")
    poison = await client.start("idempotent", "poison")

    async def blocked():
        if all(worker.poll() is not None for worker in fleet.workers.values()):
            await fleet.add(lease=1)
        return (await poison.state()).status == "blocked"

    await eventually(blocked, 100)
    assert "crashed its worker 5 times" in (await poison.state()).reason
    assert len(fleet.passed("paid", "poison")) == 5
    assert (await innocent.wait()).status == "completed"
    await poison.cancel()
    assert (await reaches(poison, "cancelled")).requests == ()
    assert len(fleet.passed("paid", "poison")) == 5


async def die_with_runs_of(agent, backend, clock):
    await backend.scheduler.claim(Claim(worker="gone", agents={agent: None}, limit=1, now=clock.now()))
    await backend.scheduler.reap("another", clock.now())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["talker", "fetcher"])
async def test_deaths_during_an_outage_are_not_held_against_a_run_whose_tries_come_back(backend, clock, name):
    tries = []

    def fail_six_times():
        tries.append(clock.now())
        if len(tries) <= 6:
            raise ModelError("Overloaded.", "model_unavailable", retryable=True)
        return "ok"

    @tool(effect="read", retries=6)
    async def fetch() -> str:
        return fail_six_times()

    @workflow
    async def fetcher(ctx: Context, text: str) -> str:
        return await ctx.call(fetch)

    agents = [fetcher, Agent("talker", model=FunctionModel(lambda messages: fail_six_times()))]
    async with perdure.connect(backend, worker=False, clock=clock) as client:
        run = await client.start(name, "Go.")
        for _ in range(7):
            await die_with_runs_of(name, backend, clock)
            async with perdure.connect(backend, agents=agents, clock=clock) as rt:
                await settle(rt)
            await clock.advance(60)
        assert (await run.state()).status == "completed"
        assert len(await logged(run, "run.recovered")) == 7


@pytest.mark.slow
async def test_deaths_are_not_held_against_a_suspect_that_is_waiting_to_run_apart(backend, clock):
    release = asyncio.Event()

    async def hold(messages):
        await release.wait()
        return "ok"

    agent = Agent("a", model=FunctionModel(hold))

    async def died_with(run):
        """Leave the log as a worker does that takes the run over, and dies before it has decided anything."""
        record = await store.run("default", run.id)
        event = await store.next_entry(record, *RUN_RECOVERED({}))
        assert (
            await store.send("default", run.id, fence=Fence(record.epoch, record.seq), events=(event,))
        ).ok

    async with perdure.connect(backend, worker=False, clock=clock) as client:
        store = RuntimeInternals(client).store
        runs = [await client.start("a", "Go.") for _ in range(2)]
        for run in runs * 6:
            await died_with(run)
        async with perdure.connect(backend, agents=[agent], clock=clock) as rt:

            async def statuses():
                return sorted([(await run.state()).status for run in runs]) == ["running", "waiting"]

            await eventually(statuses)
            release.set()
            await settle(rt)
            await clock.advance(1)
            assert [await run.result() for run in runs] == ["ok", "ok"]
        assert [len(await logged(run, "run.isolated")) for run in runs] == [1, 1]
