"""However much a run does at once, each commit and each transaction stays within its limit."""

import asyncio
from collections import Counter

import pytest

import perdure
from perdure import Context, tool, workflow
from perdure.fabric.commands import control
from perdure.fabric.log import pipeline
from perdure.fabric.storage import weight
from perdure.infrastructure.serving_factory import open_backend
from perdure.kernel.core.errors import Unavailable
from tests.support.waiting import eventually, kinds, reaches

FULL = 10 * weight.ROW
MANY = 120


class Watched:
    """A backend that keeps the transactions that it is sent, and can stop taking them."""

    def __init__(self, backend):
        self._backend = backend
        self.transactions = []
        self.stop_after = None
        self.stopped = False

    def __getattr__(self, name):
        return getattr(self._backend, name)

    async def commit(self, commits):
        if self.stopped:
            raise Unavailable("The database is away.")
        self.transactions.append(commits)
        verdicts = await self._backend.commit(commits)
        self.stopped = any(event.kind == self.stop_after for each in commits for event in each.events)
        return verdicts

    @property
    def commits(self):
        return [commit for transaction in self.transactions for commit in transaction]


@pytest.fixture
async def backend():
    async with open_backend("memory://") as inner:
        yield Watched(inner)


@pytest.fixture
def small(monkeypatch, backend):
    """Limits that a hundred rows are far beyond. A commit may hold a full buffer and as much in starts."""
    monkeypatch.setattr(pipeline, "FULL_COMMIT", FULL)
    monkeypatch.setattr(control, "FULL_COMMIT", FULL)
    monkeypatch.setattr(weight, "FULL_TRANSACTION", 2 * FULL)
    yield
    assert max(map(weight.of_commit, backend.commits)) < 3 * FULL
    assert max(sum(map(weight.of_commit, each)) for each in backend.transactions) < 5 * FULL


@workflow
async def leaf(ctx: Context, text: str) -> int:
    return len(text)


@workflow
async def sleeper(ctx: Context, n: int) -> None:
    await ctx.sleep(3600)


@workflow
async def parent(ctx: Context, how: str) -> None:
    if how == "handles":
        await asyncio.gather(*(ctx.start(sleeper, n) for n in range(MANY)))
        await ctx.receive("end")
    else:
        children = asyncio.gather(*(ctx.call(sleeper, n) for n in range(MANY)))
        await asyncio.wait([children, asyncio.create_task(ctx.receive("end"))], return_when="FIRST_COMPLETED")
        if how == "gives up":
            children.cancel()


async def children_are(rt, status):
    async def all_there():
        return len(await rt.runs(agent=sleeper, status=status, limit=1000)) == MANY

    await eventually(all_there)


@pytest.mark.parametrize(("children", "size"), [(450, 1), (160, 60_000)])
@pytest.mark.slow
async def test_children_start_in_batches_by_count_and_by_bytes(backend, children, size):
    @workflow
    async def fan(ctx: Context) -> int:
        return sum(
            await asyncio.gather(*(ctx.call(leaf, "x" * size, thread=f"t{n}") for n in range(children)))
        )

    async with perdure.connect(backend, agents=[fan, leaf]) as rt:
        assert await rt.run(fan) == children * size
    assert max(len(commit.start) for commit in backend.commits) <= 205
    assert max(sum(len(run.first.data) for run in each.start) for each in backend.commits) < 4.1 * 2**20


async def test_each_call_of_a_fan_out_starts_after_its_own_intent_is_committed(backend, small):
    @tool
    async def pay(n: int) -> bool:
        intents = (e.data for each in backend.commits for e in each.events if e.kind == "tool.started")
        return any(b'{"n":%d}' % n in data for data in intents)

    @workflow
    async def fan(ctx: Context) -> list[bool]:
        for _ in range(MANY):
            ctx.uuid()
        return await asyncio.gather(*(ctx.call(pay, n) for n in range(MANY)))

    async with perdure.connect(backend, agents=[fan]) as rt:
        assert await rt.run(fan) == [True] * MANY


async def test_a_request_and_its_event_are_never_in_different_batches(backend, small):
    @workflow
    async def survey(ctx: Context) -> None:
        await asyncio.gather(ctx.sleep(3600), *(ctx.ask(f"Question {n}?") for n in range(MANY)))

    async with perdure.connect(backend, agents=[survey]) as rt:
        run = await rt.start(survey)
        await reaches(run, "waiting")
        await run.cancel()
        await reaches(run, "cancelled")
    for commit in backend.commits:
        assert len(commit.open) == [event.kind for event in commit.events].count("request.opened")
    assert sum(len(commit.open) for commit in backend.commits) == MANY


@pytest.mark.parametrize("how", ["handles", "returns", "gives up", "cancel", "force"])
async def test_a_parent_of_many_stops_them_in_batches(backend, small, how):
    async with perdure.connect(backend, agents=[parent, sleeper]) as rt:
        run = await rt.start(parent, how)
        await children_are(rt, "waiting")
        if how in ("cancel", "force"):
            await run.cancel(force=how == "force")
        else:
            await run.signal("end")
        assert (await run.wait()).status == ("cancelled" if how in ("cancel", "force") else "completed")
        await children_are(rt, "cancelled")


@pytest.mark.parametrize("how", ["returns", "gives up"])
async def test_the_next_worker_closes_what_a_dead_one_had_not(backend, small, how):
    settings = {"lease": 0.3, "drain": 0, "poll": 0.05}
    async with perdure.connect(backend, agents=[parent, sleeper], settings=settings) as rt:
        run = await rt.start(parent, how)
        await children_are(rt, "waiting")
        backend.stop_after = "child.failed"
        await run.signal("end")
        await eventually(lambda: backend.stopped)
        assert 0 < (await kinds(run)).count("child.failed") < MANY
    backend.stop_after = None
    backend.stopped = False
    async with perdure.connect(backend, agents=[parent, sleeper], settings=settings) as rt:
        run = await rt.get(run.id)
        await run.result()
        await children_are(rt, "cancelled")
        assert Counter(await kinds(run))["child.failed"] == MANY


async def test_no_call_starts_once_a_cancel_has_come_between_two_batches(backend, small):
    paid = []

    @tool
    async def pay(n: int) -> None:
        paid.append(n)

    @workflow
    async def fan(ctx: Context) -> None:
        await ctx.receive("go")
        await asyncio.gather(
            *(call for n in range(MANY) for call in (ctx.call(pay, n), ctx.call(sleeper, n)))
        )

    async with (
        perdure.connect(backend, agents=[fan, sleeper]) as rt,
        perdure.connect(backend._backend, worker=False) as client,
    ):
        run = await rt.start(fan)
        backend.stop_after = "tool.started"
        await run.signal("go")
        await eventually(lambda: backend.stopped)
        await (await client.get(run.id)).cancel()
        before = len(paid), len(await client.runs(agent=sleeper, limit=1000))
        backend.stop_after = None
        backend.stopped = False
        await reaches(run, "cancelled")
        assert (len(paid), len(await client.runs(agent=sleeper, limit=1000))) == before < (MANY, MANY)


async def test_an_interrupt_cancels_a_tree_that_is_too_large_for_its_one_commit(backend, small):
    async with perdure.connect(backend, agents=[parent, sleeper]) as rt:
        first = await rt.start(parent, "handles", thread="t")
        await children_are(rt, "waiting")
        await rt.start(parent, "handles", thread="t", busy="interrupt")
        await reaches(first, "cancelled")
        await children_are(rt, "cancelled")
