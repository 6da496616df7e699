"""`Erasure`, which is optional: finding a person's runs, and leaving nothing of them behind."""

import asyncio
from dataclasses import replace
from unittest import SkipTest

from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome
from perdure.kernel.runtime.erasure import STEER, Attribution, Erasure, tombstone
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.graph import Edge, GraphStore
from perdure.kernel.storage.search import Memory, Namespace, Passage, Vector, VectorStore
from perdure.testing.conformance.driver import AGENT, ALL, END, NOW, Driver, message
from perdure.testing.conformance.stocked import stocked

THREAD = AgentId("tenant", AGENT, "thread")


def _erasure(backend: Backend) -> Erasure:
    erasure: Erasure | None = getattr(backend, "erasure", None)
    if erasure is None:
        raise SkipTest("The backend has no Erasure.")
    return erasure


class ErasureChecks:
    async def test_a_persons_runs_are_found_until_they_are_erased(self, backend: Backend) -> None:
        erasure = _erasure(backend)
        db = Driver(backend)
        await db.start("own", fresh=True, attribution=Attribution("ann"))
        await db.start("fork", thread="thread", fresh=True, attribution=Attribution("bob", ("ann", "cy")))
        await db.start("steered", attribution=Attribution("bob"))
        await Driver(backend, "other").start("elsewhere", attribution=Attribution("ann", ("cy",)))
        await erasure.attribute(db.tenant, {id: Attribution("cy", ("ann",)) for id in ("steered", "none")})
        assert [(await db.get(id)).caller for id in ("own", "fork", "steered")] == ["ann", "bob", "bob"]
        assert list(await erasure.runs_of(db.tenant, "ann")) == ["fork", "own", "steered"]
        assert list(await erasure.runs_of(db.tenant, "cy")) == ["fork"]
        await db.write("fork", next=END)
        await backend.erase(THREAD, None, ALL)
        assert list(await erasure.runs_of(db.tenant, "ann")) == ["own", "steered"]

    async def test_runs_without_a_caller_are_listed_until_they_get_one(self, backend: Backend) -> None:
        erasure = _erasure(backend)
        db = Driver(backend)
        for run_id in "abc":
            await db.start(run_id)
        await db.start("known", attribution=Attribution("ann"))
        await Driver(backend, "other").start("d")
        await db.write("a", next=END)
        assert list(await erasure.unattributed(db.tenant, False, "", 2)) == ["a", "b"]
        assert list(await erasure.unattributed(db.tenant, False, "b", ALL)) == ["c"]
        assert list(await erasure.unattributed(db.tenant, True, "", ALL)) == ["b", "c"]
        await erasure.attribute(db.tenant, {"b": Attribution("ann"), "c": Attribution(None, ("bob",))})
        assert list(await erasure.unattributed(db.tenant, False, "", ALL)) == ["a", "c"]
        assert list(await erasure.runs_of(db.tenant, "ann")) == ["b", "known"]

    async def test_a_thread_stays_while_its_budget_binds_another_run(self, backend: Backend) -> None:
        _erasure(backend)
        db = Driver(backend)
        await db.start("root", thread="thread")
        await db.start("detached", attribution=Attribution("ann", budgets=("root",)))
        await db.write("root", next=END)
        assert await backend.erase(THREAD, None, ALL) is None
        await db.write("detached", at=NOW + 2, next=END)
        assert await backend.erase(THREAD, NOW + 1, ALL) is None
        assert await backend.erase(THREAD, NOW + 3, ALL) == ["root"]

    async def test_erasing_leaves_tombstones_and_keeps_later_blobs_out(self, backend: Backend) -> None:
        erasure = _erasure(backend)
        db = Driver(backend)
        await db.start("rün", thread="thread")
        steering = replace(message(f"{STEER}/steering", "rün"), subject=STEER)
        await db.apply(db.commit("rün", deliver=(steering, message(f"{STEER}/signal", "rün"))))
        await db.write("rün", consume=(steering.id,), next=END)
        await backend.erase(THREAD, None, ALL)
        await erasure.scrub()
        await erasure.sweep(db.tenant)
        digests = [tombstone(db.tenant, id) for id in ("rün", "steering", "signal", "unused")]
        assert set(await erasure.tombstoned(db.tenant, digests)) == set(digests[:2])
        assert not await erasure.tombstoned("other", digests)
        await db.assert_unchanged_by(db.starting("steering"), Outcome.ID_USED)
        for run_id, kept in [("rün", None), ("unused", b"late")]:
            await backend.blobs.put(db.tenant, run_id, "key", b"late")
            assert await backend.blobs.get(db.tenant, run_id, "key") == kept

    async def test_a_shared_slip_is_erased_with_the_last_run_that_shares_it(self, backend: Backend) -> None:
        _erasure(backend)
        db = Driver(backend)
        slip = Slip(db.tenant, "shelf", "key", "first", b"data")
        place = slip.tenant, slip.shelf, slip.key
        elsewhere = replace(slip, tenant="other")
        other = Driver(backend, "other")
        await other.start("a")
        await other.write("a", shared=(elsewhere,))
        await db.start("a", thread="a")
        await db.start("b", thread="b")
        await db.assert_unchanged_by(db.commit("a", epoch=99, shared=(slip,)), Outcome.STALE)
        assert await backend.register.get(*place) is None
        await db.write("a", shared=(slip,), next=END)
        await db.write("b", shared=(replace(slip, stamp="second"),))
        await db.write("b", shared=(slip,), next=END)
        for thread, left in [("a", slip), ("b", None)]:
            assert await backend.erase(AgentId(db.tenant, AGENT, thread), None, ALL) == [thread]
            assert await backend.register.get(*place) == left
        assert await backend.register.get("other", slip.shelf, slip.key) == elsewhere

    async def test_a_slip_that_is_shared_during_an_erasure_stays(self, backend: Backend) -> None:
        _erasure(backend)
        db = Driver(backend)
        for number in range(8):
            slip = Slip(db.tenant, "shelf", f"key {number}", "stamp", b"data")
            old, new, last = (f"{name} {number}" for name in ("old", "new", "last"))
            for run_id in (old, new, last):
                await db.start(run_id, thread=run_id)
            await db.write(old, shared=(slip,), next=END)
            await asyncio.gather(
                db.write(new, shared=(slip,), next=END),
                backend.erase(AgentId(db.tenant, AGENT, old), None, ALL),
            )
            assert await backend.register.get(slip.tenant, slip.shelf, slip.key) == slip
            await db.write(last, shared=(slip,), next=END)
            await asyncio.gather(
                *(backend.erase(AgentId(db.tenant, AGENT, id), None, ALL) for id in (new, last))
            )
            assert await backend.register.get(slip.tenant, slip.shelf, slip.key) is None

    async def test_the_tenants_that_have_runs_are_listed(self, backend: Backend) -> None:
        erasure = _erasure(backend)
        for tenant, run_id in [("b", "1"), ("é", "1"), ("b", "2"), ("Z", "1")]:
            await Driver(backend, tenant).start(run_id)
        assert list(await erasure.tenants("", 2)) == ["Z", "b"]
        assert list(await erasure.tenants("b", ALL)) == ["é"]

    async def test_clearing_empties_one_namespace_and_one_scope(self, backend: Backend) -> None:
        erasure = _erasure(backend)
        edge = Edge("a", "knows", "b")
        memory = await stocked(backend, Memory)
        vectors = await stocked(backend, VectorStore)
        graph = await stocked(backend, GraphStore)
        spaces = [Namespace("tenant", "ann"), Namespace("tenant", "anna"), Namespace("other", "ann")]
        for space in spaces:
            await memory.put(space, [Passage("p", "tea", terms={"tea": 1})])
            await vectors.put(space, "model", [Vector("without a passage", [1, 0])])
            await graph.add(space.tenant, f"of {space.name}", [edge])
        await erasure.clear("tenant", "ann", "of ann")
        for space, left in zip(spaces, [0, 1, 1], strict=True):
            assert len(await memory.get(space, ["p"])) == left
            assert len(await memory.search(space, ["tea"], ALL, {})) == left
            assert len(await vectors.search(space, "model", [1, 0], ALL, {})) == left
            assert len(await graph.touching(space.tenant, f"of {space.name}", ["a"], ALL)) == left
