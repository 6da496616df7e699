"""`RequestBook`, and opening and closing requests."""

from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome, Settlement, Verdict
from perdure.kernel.runtime.records import RequestKind
from perdure.testing.conformance.driver import NOW, PARK, Driver, request


class RequestBookChecks:
    async def test_a_request_is_kept_whole_open_or_closed(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("root", "run")
        asked = request("q", "root", "run", kind=RequestKind.QUESTION, to="ann")
        assert await backend.requests.get(db.tenant, "q") is None
        await db.write("run", open=(asked,))
        assert await backend.requests.get(db.tenant, "q") == asked
        assert list(await backend.requests.find(db.tenant, limit=1)) == [asked]
        await db.apply(db.commit("run", close=(Settlement("q", b"yes", required=True),)))
        assert await backend.requests.get(db.tenant, "q") == replace(asked, outcome=b"yes")
        assert await db.find_requests() == []

    async def test_open_requests_are_listed_oldest_first_then_by_id(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        ages = [("c", 1), ("a", 0), ("z", 2), ("b", 1)]
        await db.write("run", open=tuple(request(id, "run", at=NOW - age) for id, age in ages))
        assert await db.find_requests() == ["z", "b", "c", "a"]
        assert await db.find_requests(2) == ["z", "b"]
        assert await db.find_requests(after="unknown") == []
        await db.write("run", close=(Settlement("b", b"done"),))
        assert await db.find_requests(after="b") == ["c", "a"]

    async def test_requests_are_found_by_kind_and_addressee(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        doubt = request("c", "run", kind=RequestKind.DOUBT, to="ann")
        await db.write("run", open=(request("a", "run"), request("b", "run", to="ann"), doubt))
        assert await db.find_requests(kind=RequestKind.APPROVAL) == ["a", "b"]
        assert await db.find_requests(to="ann") == ["b", "c"]
        assert await db.find_requests(1, kind=RequestKind.DOUBT, to="ann") == ["c"]
        assert await db.find_requests(to="bob") == []

    async def test_requests_are_found_under_whole_ids_of_a_lineage(self, backend: Backend) -> None:
        db = Driver(backend)
        for lineage in [("r",), ("r", "c"), ("r", "c", "g"), ("r", "c2"), ("r2",), ("r/c",), ("r%",)]:
            await db.start(*lineage)
            await db.write(lineage[-1], open=(request(lineage[-1], *lineage),))
        assert await db.find_requests(under=("r",)) == ["c", "c2", "g", "r"]
        assert await db.find_requests(under=("r", "c")) == ["c", "g"]
        assert await db.find_requests(under=("r%",)) == ["r%"]
        assert await db.find_requests(under=("c",)) == []

    async def test_opening_a_known_request_changes_nothing(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", open=(request("q", "run"),))
        await db.write("run", open=(request("q", "run", to="ann"),))
        assert await backend.requests.get(db.tenant, "q") == request("q", "run")
        await db.write("run", close=(Settlement("q", b"yes"),))
        await db.write("run", open=(request("q", "run"),))
        assert await db.settled_as("q") == b"yes"

    async def test_a_request_can_be_opened_and_closed_by_one_commit(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", open=(request("q", "run"),), close=(Settlement("q", b"withdrawn"),))
        assert await db.settled_as("q") == b"withdrawn"

    async def test_the_first_settlement_stands(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", open=(request("q", "run"),))
        await db.write("run", close=(Settlement("q", b"first"), Settlement("q", b"second")))
        await db.write("run", close=(Settlement("q", b"third"), Settlement("unknown", b"fourth")))
        assert await db.settled_as("q") == b"first"
        assert await backend.requests.get(db.tenant, "unknown") is None

    async def test_a_resent_decision_is_repeated_and_another_is_refused(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("run")
        await db.write("run", open=(request("q", "run"),), next=PARK)
        approve = db.delivering("yes", "run", close=(Settlement("q", b"yes", required=True),))
        deny = db.delivering("no", "run", close=(Settlement("q", b"no", required=True),))
        assert await db.send(approve) == Verdict(Outcome.APPLIED, 1, woke=True)
        await db.assert_unchanged_by(approve, Outcome.REPEATED)
        await db.assert_unchanged_by(deny, Outcome.SETTLED)
        assert await db.settled_as("q") == b"yes"
