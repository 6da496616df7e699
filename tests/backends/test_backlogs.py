"""A backlog costs others nothing: not their turn, and not the time of their look-ups."""

from collections import Counter
from itertools import product

import pytest

from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.infrastructure.sqlite.backend import SqliteBackend
from perdure.infrastructure.storage.rules import TIMERS_PER_ROUND
from perdure.kernel import Status
from perdure.testing.conformance.driver import NOW, Driver, new_run


async def delay(backend, tenant, count, due, **options):
    db = Driver(backend, tenant)
    runs = [new_run(f"{n:05}", not_before=due + n / 1000, **options) for n in range(count)]
    await db.apply(db.commit(runs[0].id, start=tuple(runs)))


async def awake(backend, tenant):
    return sorted((run.turn, run.id) for run in await backend.runs.find(tenant, limit=10_000) if run.turn)


@pytest.mark.parametrize("after_tenant", ["", "flood"])
async def test_tenants_take_turns_for_due_runs(backend, after_tenant):
    await delay(backend, "flood", 3 * TIMERS_PER_ROUND, NOW - 100)
    await delay(backend, "early", 2, NOW - 1)
    await delay(backend, "not-due", 2, NOW + 1)
    await delay(backend, "quiet", 2, NOW - 1)
    leases = await Driver(backend).claim(6, after_tenant=after_tenant)
    assert Counter(lease.run.tenant for lease in leases) == {"early": 2, "flood": 2, "quiet": 2}
    assert len(await awake(backend, "flood")) == TIMERS_PER_ROUND + TIMERS_PER_ROUND // 3
    assert await awake(backend, "not-due") == []


async def test_a_backlog_of_due_runs_joins_its_thread_in_order(backend):
    count = 2 * TIMERS_PER_ROUND + 20
    await delay(backend, "flood", count, NOW - 100, thread="one")
    assert await Driver(backend).claimed() == ["00000"]
    assert await Driver(backend).claimed() == []
    assert await awake(backend, "flood") == [(n + 1, f"{n:05}") for n in range(count)]


async def test_more_tenants_than_a_round_are_woken_from_the_one_whose_turn_it_is(backend):
    await delay(backend, "flood", TIMERS_PER_ROUND, NOW - 100)
    tenants = [f"t{n:03}" for n in range(TIMERS_PER_ROUND + 10)]
    await backend.commit([Driver(backend, each).starting("run", not_before=NOW) for each in tenants])
    leases = await Driver(backend).claim(4, after_tenant=tenants[-3])
    assert [lease.run.tenant for lease in leases] == [*tenants[-2:], "flood", tenants[0]]


async def test_every_mix_of_filters_finds_the_same_runs_whichever_index_it_takes(backend):
    reference = InMemoryBackend()
    for db in (Driver(backend), Driver(reference)):
        for n, (agent, thread) in enumerate(product("ab", ["x", "x", "xy", "z"])):
            await db.start(f"run-{n}", agent=agent, thread=thread, at=NOW + n % 3)
        await db.apply(db.commit("run-0", start=(new_run("run-0", "child", agent="a", thread="x"),)))
    choices = {
        "statuses": [None, set(), {Status.QUEUED}, {Status.QUEUED, Status.FAILED}],
        "agent": [None, "a"],
        "thread": [None, "x"],
        "after": [None, "run-4"],
    }
    roots = [{}, *({"prefix": prefix, "latest": latest} for prefix in ("", "x") for latest in (False, True))]
    seen = set()
    for values, more in product(product(*choices.values()), roots):
        filters = {**dict(zip(choices, values, strict=True)), **more, "limit": 4}
        found = [run.id for run in await backend.runs.find(db.tenant, **filters)]
        assert found == [run.id for run in await reference.runs.find(db.tenant, **filters)], filters
        seen.update(found)
    assert len(seen) == 9


@pytest.mark.parametrize("analysed", [False, True])
async def test_sqlite_finds_runs_by_status_agent_and_thread_without_reading_the_others(tmp_path, analysed):
    lookups = [
        ({"statuses": {Status.FAILED}}, 0),
        ({"statuses": {Status.QUEUED, Status.BLOCKED}}, 5),
        ({"agent": "rare"}, 1),
        ({"agent": "agent"}, 5),
        ({"agent": "agent", "statuses": {Status.WAITING}}, 0),
        ({"agent": "agent", "thread": "long"}, 5),
        ({"thread": "first"}, 1),
    ]

    async def steps_with(count):
        steps = []
        async with SqliteBackend(tmp_path / f"{count}.db") as backend:
            db = Driver(backend)
            await db.start("first", agent="rare", at=NOW - 1)
            await db.apply(*(db.starting(f"{n:05}", thread="long") for n in range(count)))
            if analysed:
                await backend._writer.rows("ANALYZE")
            await db.find_runs(1)  # loads the schema
            await backend._reader.read(lambda sql: sql.set_progress_handler(lambda: steps.append(1), 1))
            for filters, found in lookups:
                assert len(await db.find_runs(5, **filters)) == found
        return len(steps)

    assert await steps_with(1000) < 1.1 * await steps_with(100)
