"""`Catalog`, which is optional: runs are listed by tag, caller, code and parent."""

import math
from typing import cast
from unittest import SkipTest

from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.catalog import Catalog, Facet
from perdure.kernel.runtime.commit import Transition
from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.records import Status
from perdure.testing.conformance.driver import END, FAIL, NOW, Driver, ids, new_run

NEWEST = math.inf, ""


def _catalog(backend: Backend) -> Catalog:
    if (catalog := getattr(backend, "catalog", None)) is None:
        raise SkipTest("This backend has no catalog.")
    return cast(Catalog, catalog)


async def _listed(db: Driver, facet: Facet, *names: str) -> list[str]:
    return ids(await _catalog(db.backend).listed(db.tenant, facet, set(names), NEWEST, -math.inf, 100))


class CatalogChecks:
    async def test_runs_are_listed_by_tag_and_caller_between_two_places(self, backend: Backend) -> None:
        catalog = _catalog(backend)
        db = Driver(backend)
        ann = Attribution("ann", tags=("red", "big"))
        for id, at, fresh in [("a", NOW, True), ("c", NOW + 1, False), ("b", NOW + 1, True)]:
            await db.apply(db.starting(id, at=at, fresh=fresh, attribution=ann))
        await db.apply(db.starting("d", at=NOW + 2, attribution=Attribution("bob", ("red",), tags=("blue",))))
        for facet, name in [(Facet.TAG, "red"), (Facet.CALLER, "ann")]:
            assert await _listed(db, facet, name) == ["c", "b", "a"]
            assert await _listed(Driver(backend, "other"), facet, name) == []
            assert ids(await catalog.listed(db.tenant, facet, {name}, (NOW + 1, "c"), NOW, 1)) == ["b"]
            assert ids(await catalog.listed(db.tenant, facet, {name}, NEWEST, NOW + 1, 9)) == ["c", "b"]
        assert await _listed(db, Facet.TAG, "red", "big", "blue") == ["d", "c", "b", "a"]
        assert await catalog.tagged(db.tenant, ["a", "d", "none"], {"red", "green"}) == {"a"}
        assert await catalog.tagged("other", ["a"], {"red"}) == set()
        for place, first in [((NOW + 1, ""), "b"), ((NOW + 1, "c"), "c"), (NEWEST, None)]:
            assert await catalog.first_from(db.tenant, place) == first

    async def test_tags_go_with_their_run(self, backend: Backend) -> None:
        catalog = _catalog(backend)
        db = Driver(backend)
        await db.apply(db.starting("run", attribution=Attribution("ann", tags=("red",))))
        await db.write("run", next=END)
        await backend.erase((await db.get("run")).address, None, 10)
        assert await catalog.tagged(db.tenant, ["run"], {"red"}) == set()

    async def test_runs_are_listed_by_their_parent(self, backend: Backend) -> None:
        _catalog(backend)
        db = Driver(backend)
        await db.apply(db.starting("root"))
        await db.write("root", start=(new_run("root", "a"), new_run("root", "b"), new_run("root", "a", "c")))
        for parent, children in [("", ["root"]), ("root", ["b", "a"]), ("a", ["c"]), ("none", [])]:
            assert await _listed(db, Facet.PARENT, parent) == children

    async def test_a_code_lasts_as_long_as_its_status(self, backend: Backend) -> None:
        catalog = _catalog(backend)
        db = Driver(backend)
        for id, to in [("blocked", Transition(Status.BLOCKED, code="doubt")), ("old", FAIL), ("done", END)]:
            await db.running(id)
            await db.write(id, next=to)
        assert await _listed(db, Facet.CODE, "doubt") == ["blocked"]
        assert await _listed(db, Facet.CODE, "") == ["old"]
        epoch = (await db.get("old")).epoch
        await catalog.set_codes(db.tenant, {"old": (epoch - 1, "stale"), "done": (epoch, "error")})
        assert [(await db.get(id)).code for id in ("old", "done")] == ["", ""]
        await catalog.set_codes(db.tenant, {"old": (epoch, "error"), "none": (epoch, "error")})
        assert await _listed(db, Facet.CODE, "error") == ["old"]
        await db.apply(db.delivering("wake", "blocked"))
        assert (await db.get("blocked")).code == ""

    async def test_failed_runs_are_counted_by_code(self, backend: Backend) -> None:
        if (failures := getattr(backend, "failures", None)) is None:
            raise SkipTest("This backend does not count failures.")
        db = Driver(backend)
        error = Transition(Status.FAILED, code="error")
        blocked = Transition(Status.BLOCKED, code="doubt")
        for id, to in [("a", error), ("b", error), ("old", FAIL), ("blocked", blocked), ("done", END)]:
            await db.running(id)
            await db.write(id, next=to)
        run = await db.get("a")
        for agent in (None, run.agent):
            assert await failures.count(db.tenant, agent, run.created_at) == {"error": 2, "": 1}
        assert not await failures.count(db.tenant, None, run.created_at + 1)
        assert not await failures.count(db.tenant, "another", 0)
        assert not await failures.count("other", None, 0)

    async def test_the_unread_messages_of_unfinished_runs_are_listed(self, backend: Backend) -> None:
        catalog = _catalog(backend)
        db = Driver(backend)
        await db.apply(db.starting("run"))
        subjects = ["skipped:a", "signal:skipped:b", "skipped:c"]
        await db.apply(
            db.commit("run", deliver=tuple(Message(each, "run", each, b"x", NOW) for each in subjects))
        )
        assert ids(await catalog.unread(db.tenant, "skipped:", ("", 0), 9)) == ["skipped:a", "skipped:c"]
        assert ids(await catalog.unread(db.tenant, "skipped:", ("run", 1), 9)) == ["skipped:c"]
        assert not await catalog.unread("other", "skipped:", ("", 0), 9)
