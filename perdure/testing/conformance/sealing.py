"""`Sealing`, which is optional: keeping a keyring, and refusing whoever lacks its key."""

from collections.abc import Awaitable
from dataclasses import replace
from typing import Any
from unittest import SkipTest

from perdure.kernel.core.errors import KeyRequired
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.backend import Backend, Claim
from perdure.kernel.runtime.commit import Settlement, Transition
from perdure.kernel.runtime.records import Status, WorkerRecord
from perdure.kernel.runtime.register import Slip
from perdure.kernel.runtime.sealing import Keyring, Sealing
from perdure.kernel.storage.graph import Edge, GraphStore
from perdure.kernel.storage.search import Memory, Namespace, Passage, Vector, VectorStore
from perdure.kernel.storage.tasks import TaskStore
from perdure.testing.conformance.driver import AGENT, NOW, Driver, entry, message, new_run, request
from perdure.testing.conformance.stocked import stocked

FIRST = Keyring("~kAAAAAAAA", "~key:first", b"\0one")
SECOND = Keyring("~kBBBBBBBB", "~key:second", b"\0two")


def _sealing(backend: Backend) -> Sealing:
    sealing: Sealing | None = getattr(backend, "sealing", None)
    if sealing is None:
        raise SkipTest("This backend cannot be sealed.")
    return sealing


async def _is_refused(call: Awaitable[Any]) -> bool:
    try:
        await call
    except KeyRequired:
        return True
    return False


class SealingChecks:
    async def test_a_keyring_replaces_only_the_one_that_is_named(self, backend: Backend) -> None:
        sealing = _sealing(backend)
        assert await sealing.keyring() is None
        assert await sealing.seal(FIRST, None) and await sealing.seal(FIRST, None)
        assert not await sealing.seal(SECOND, None)
        assert await sealing.keyring() == FIRST
        await backend.blobs.put("tenant", "run", "key", FIRST.mark.encode())
        assert not await sealing.holds_unsealed(FIRST.mark)
        assert await sealing.seal(SECOND, FIRST)
        assert await sealing.keyring() == SECOND

    async def test_a_sealed_backend_takes_content_only_with_the_newest_mark(self, backend: Backend) -> None:
        sealing = _sealing(backend)
        driver = Driver(backend)
        await driver.apply(driver.starting("run"), driver.commit("run", open=(request("old", "run"),)))
        await backend.register.put(Slip("tenant", "shelf", "old", "1", b"clear"), None)
        await sealing.seal(FIRST, None)
        assert await sealing.holds_unsealed(FIRST.mark)
        await sealing.seal(SECOND, FIRST)
        for text, refused in [("", True), ("clear", True), (FIRST.mark, True), (SECOND.mark + "x", False)]:
            data = text.encode()
            changes: list[dict[str, Any]] = [
                {"start": (replace(new_run("new"), first=replace(entry(1), data=data)),)},
                {"events": (replace(entry(2), data=data),)},
                {"deliver": (message("id", "run", data),)},
                {"open": (replace(request("new", "run"), data=data),)},
                {"close": (Settlement("old", data),)},
                {"next": Transition(Status.WAITING, text or "clear")},
            ]
            for change in changes:
                assert await _is_refused(driver.apply(driver.commit("run", **change))) is refused, change
            assert await _is_refused(backend.blobs.put("tenant", "run", "key", data)) is refused
            for key, replacing in [("new", None), ("old", "1")]:
                slip = Slip("tenant", "shelf", key, "2", data)
                assert await _is_refused(backend.register.put(slip, replacing)) is refused

    async def test_its_stores_take_content_only_with_the_newest_mark(self, backend: Backend) -> None:
        await _sealing(backend).seal(FIRST, None)
        space = Namespace("tenant", "space")
        thread = AgentId("tenant", AGENT, "thread")
        memory = await stocked(backend, Memory)
        vectors = await stocked(backend, VectorStore)
        graph = await stocked(backend, GraphStore)
        tasks = await stocked(backend, TaskStore)
        for text, refused in [("clear", True), (FIRST.mark, False)]:
            assert await _is_refused(memory.put(space, [Passage("id", text)])) is refused
            assert await _is_refused(memory.replace(space, "", [Passage("id", text)])) is refused
            assert await _is_refused(vectors.put(space, "model", [Vector(text, [1, 0])])) is refused
            assert await _is_refused(graph.add("tenant", "scope", [Edge("a", text, "b")])) is refused
            assert await _is_refused(tasks.add(thread, "run", "key", text, 9)) is refused

    async def test_only_a_worker_with_the_key_can_renew_and_claim(self, backend: Backend) -> None:
        sealing = _sealing(backend)
        driver = Driver(backend)
        await driver.apply(driver.starting("run"))
        keyless = WorkerRecord("a", (AGENT,), 60)
        keyed = WorkerRecord("b", (AGENT, FIRST.key_id), 60)
        for worker in (keyless, keyed):
            async with backend.scheduler.heartbeat(worker) as beat:
                await beat()
                await sealing.seal(FIRST, None)
                claim = Claim(worker=worker.id, agents={AGENT: None}, limit=1, now=NOW)
                assert await _is_refused(beat()) is (worker is keyless)
                assert await _is_refused(backend.scheduler.claim(claim)) is (worker is keyless)
                assert (await driver.get("run")).worker == (None if worker is keyless else worker.id)
