"""`Scheduler`: which runs a claim takes, and what wakes them."""

from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Transition, Wakeup
from perdure.kernel.runtime.records import FORMAT, SECONDS_PER_PRIORITY, Status
from perdure.testing.conformance.driver import AGENT, NOW, PARK, WORKER, Driver


async def _fill_tenants(backend: Backend, **counts: int) -> None:
    """Tenant `a` gets the runs a0, a1 and so on. The runs of later tenants are older."""
    for age, (tenant, count) in enumerate(counts.items()):
        db = Driver(backend, tenant)
        await db.apply(*(db.starting(f"{tenant}{n}", at=NOW - 100 * age + n) for n in range(count)))


class SchedulerChecks:
    async def test_a_claim_leases_a_run_once_and_raises_its_epoch(self, backend: Backend) -> None:
        db = Driver(backend)
        assert await db.claim() == []
        run = await db.start("run")
        [lease] = await db.claim(now=NOW + 5)
        assert lease.run == replace(run, status=Status.RUNNING, epoch=1, rank=None, worker=WORKER)
        assert lease.run == await db.get("run")
        assert not lease.recovered
        assert await db.claim() == await db.claim(worker="other") == []

    async def test_a_claim_takes_the_lowest_ranks_then_ids_up_to_its_limit(self, backend: Backend) -> None:
        db = Driver(backend)
        for run_id, age, agent in [("c", 1, AGENT), ("a", 0, AGENT), ("z", 2, "other"), ("b", 1, "other")]:
            await db.start(run_id, at=NOW - age, agent=agent)
        agents = {AGENT: None, "other": None}
        assert await db.claimed(3, agents=agents) == ["z", "b", "c"]
        assert await db.claimed(3, agents=agents) == ["a"]

    async def test_priority_goes_first_but_waiting_outweighs_it(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("urgent", priority=2)
        await db.start("old", at=NOW - 2 * SECONDS_PER_PRIORITY + 1)
        await db.start("older", at=NOW - 2 * SECONDS_PER_PRIORITY - 1)
        await db.start("lowly", at=NOW - 1, priority=-1)
        await db.start("plain")
        assert await db.claimed() == ["older", "urgent", "old", "plain", "lowly"]

    async def test_a_woken_run_keeps_its_priority_and_ages_from_its_waking(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run", priority=3, at=NOW - 1000)
        await db.write("run", next=PARK)
        await db.apply(db.delivering("m", "run", at=NOW + 7))
        assert (await db.get("run")).rank == NOW + 7 - 3 * SECONDS_PER_PRIORITY

    async def test_a_claim_takes_only_the_agents_that_it_names(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("theirs", agent="other", at=NOW - 1)
        await db.start("mine")
        assert await db.claimed(agents={}) == []
        assert await db.claimed(1) == ["mine"]
        assert await db.claimed() == []

    async def test_a_claim_takes_only_formats_that_it_knows(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("newer", format=FORMAT + 1, at=NOW - 1)
        await db.start("a")
        await db.start("b")
        assert await db.claimed(1) == ["a"]
        assert await db.claimed(format=FORMAT + 1) == ["newer", "b"]

    async def test_tenants_take_turns_in_one_claim(self, backend: Backend) -> None:
        await _fill_tenants(backend, a=3, b=1, c=2)
        assert await Driver(backend).claimed(5) == ["a0", "b0", "c0", "a1", "c1"]

    async def test_tenants_take_turns_from_the_one_after_the_last_served(self, backend: Backend) -> None:
        db = Driver(backend)
        await _fill_tenants(backend, a=3, b=3, c=3)
        assert await db.claimed(1, after_tenant="a") == ["b0"]
        assert await db.claimed(2, after_tenant="b") == ["c0", "a0"]
        assert await db.claimed(1, after_tenant="c") == ["a1"]
        assert await db.claimed(3, after_tenant="bb") == ["c1", "a2", "b1"]

    async def test_a_tenant_with_nothing_for_this_worker_uses_no_turn(self, backend: Backend) -> None:
        await Driver(backend, "a").start("other agent", agent="other")
        await Driver(backend, "b").start("newer", format=FORMAT + 1)
        await Driver(backend, "c").start("run")
        assert await Driver(backend).claimed(1) == ["run"]

    async def test_a_cap_counts_running_runs_over_all_workers_and_tenants(self, backend: Backend) -> None:
        db = Driver(backend)
        await _fill_tenants(backend, a=2, b=3)
        assert await db.claimed(1, agents={AGENT: 3}) == ["a0"]
        assert await db.claimed(agents={AGENT: 3}, worker="other") == ["a1", "b0"]
        assert await db.claimed(agents={AGENT: 3}) == []
        assert await db.claimed(agents={AGENT: 1}) == []
        await Driver(backend, "a").write("a0", next=PARK)
        assert await db.claimed(agents={AGENT: 3}) == ["b1"]

    async def test_an_agent_at_its_cap_does_not_hold_up_the_others(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(*(db.starting(run_id, agent="capped", at=NOW - 1) for run_id in "abc"))
        await db.apply(*(db.starting(run_id) for run_id in "xy"))
        assert await db.claimed(2, agents={"capped": 1, AGENT: None}) == ["a", "x"]
        assert await db.claimed(1, agents={"capped": 1, AGENT: None}) == ["y"]

    async def test_a_timer_wakes_its_run_at_its_time_and_not_before(self, backend: Backend) -> None:
        db = Driver(backend)
        for status in (Status.WAITING, Status.BLOCKED):
            await db.running(status.value)
            await db.write(status.value, next=Transition(status, "a timer", Wakeup(NOW + 10)))
            assert await db.claim(now=NOW + 9.999) == []
            [lease] = await db.claim(now=NOW + 10)
            assert (lease.run.id, lease.run.reason, lease.run.wake_at) == (status.value, "", None)
            assert not lease.recovered

    async def test_any_claim_wakes_due_runs_and_they_age_from_their_time(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", next=Transition(Status.WAITING, wakeup=Wakeup(NOW + 10)))
        assert await db.claim(now=NOW + 500, agents={"other": None}) == []
        run = await db.get("run")
        assert (run.status, run.rank, run.wake_at) == (Status.QUEUED, NOW + 10, None)

    async def test_a_timer_is_void_once_its_run_has_moved_on(self, backend: Backend) -> None:
        db = Driver(backend)
        for run_id in ("woken", "cancelled"):
            await db.running(run_id)
            await db.write(run_id, next=Transition(Status.WAITING, wakeup=Wakeup(NOW + 10)))
        await db.write("cancelled", next=Transition(Status.CANCELLED))
        await db.apply(db.delivering("m", "woken"))
        assert await db.claimed() == ["woken"]
        await db.write("woken", next=PARK)
        assert await db.claimed(now=NOW + 10**6) == []

    async def test_a_starting_worker_wakes_only_its_agents_runs_that_wait_for_one(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        diverged = Transition(Status.BLOCKED, "diverged", Wakeup(on_start=True))
        for run_id, agent, to in [("a", AGENT, diverged), ("b", "other", diverged), ("c", AGENT, PARK)]:
            await db.running(run_id, agent=agent)
            await db.write(run_id, next=to)
        assert await db.claimed() == []
        await backend.scheduler.started({AGENT}, NOW + 5)
        run = await db.get("a")
        assert (run.status, run.rank, run.wake_on_start) == (Status.QUEUED, NOW + 5, False)
        assert await db.claimed(agents={AGENT: None, "other": None}) == ["a"]
