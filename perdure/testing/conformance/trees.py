"""Trees of runs: `Supervisor.beneath` and `Commit.max_children`."""

import asyncio
from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Commit, Outcome, Settlement
from perdure.kernel.runtime.records import Spend
from perdure.testing.conformance.driver import (
    ALL,
    END,
    PARK,
    Driver,
    entries,
    ids,
    new_run,
)

CHILD = Spend(children=1)


def _spawning(db: Driver, parent: str, child: str, most: int) -> Commit:
    start = (new_run("root", parent, child, fresh=True),)
    return db.commit(parent, start=start, spend=CHILD, charge=("root",), max_children=(("root", most),))


class TreeChecks:
    async def test_unfinished_runs_beneath_one_go_by_depth_and_id(self, backend: Backend) -> None:
        db = Driver(backend)
        for path in ["r", "r b", "r C", "r bb", "r b a", "r bb A", "r b done", "r b done z", "rr", "rr c"]:
            await db.start(*path.split())
        await db.write("done", next=END)
        await db.write("C", next=PARK)

        async def beneath(*lineage: str, limit: int = ALL) -> list[str]:
            return ids(await backend.runs.beneath(db.tenant, lineage, limit))

        assert await beneath("r") == ["C", "b", "bb", "A", "a", "z"]
        assert await beneath("r", limit=2) == ["C", "b"]
        assert await beneath("r", "b") == ["a", "z"]
        assert await beneath(limit=3) == ["r", "rr", "C"]
        assert await beneath("b") == await beneath("r", "C") == []
        assert list(await backend.runs.beneath(db.tenant, ("rr",), ALL)) == [await db.get("c")]
        assert not await backend.runs.beneath("stranger", ("r",), ALL)

    async def test_each_capped_run_that_exists_must_have_spent_fewer_children(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(db.starting("root"), db.starting("root", "a"))
        await db.apply(_spawning(db, "a", "first", 1))
        await db.assert_unchanged_by(_spawning(db, "a", "second", 1), Outcome.OVER_BUDGET)
        await db.assert_unchanged_by(
            db.commit("a", max_children=(("root", 2), ("a", 1))), Outcome.OVER_BUDGET
        )
        await db.apply(db.commit("a", max_children=(("unknown", 0), ("root", 2), ("a", 2**40))))
        stranger = Driver(backend, "stranger")
        await stranger.apply(replace(stranger.starting("own"), max_children=(("root", 0), ("own", 0))))

    async def test_the_cap_on_children_is_judged_last(self, backend: Backend) -> None:
        db = Driver(backend)
        run = await db.running("run")
        last = db.fenced(run, spend=CHILD, max_children=(("run", 1),))
        over = db.commit("run", max_children=(("run", 1),))
        assert await db.outcomes(
            last,
            last,
            replace(over, mail=9),
            replace(over, start=(new_run("run"),)),
            replace(over, close=(Settlement("q", b"", True),)),
            over,
        ) == [
            Outcome.APPLIED,
            Outcome.REPEATED,
            Outcome.MAIL,
            Outcome.ID_USED,
            Outcome.SETTLED,
            Outcome.OVER_BUDGET,
        ]

    async def test_a_cap_counts_the_earlier_commits_of_its_batch_and_no_later_ones(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        root = await db.running("root")
        await db.start("other")
        capped = db.commit("other", max_children=(("root", 1),))
        spending = db.fenced(root, events=entries(2, 2), spend=CHILD)
        assert await db.outcomes(capped, spending, capped) == [
            Outcome.APPLIED,
            Outcome.APPLIED,
            Outcome.OVER_BUDGET,
        ]

    async def test_racing_commits_keep_exactly_to_a_cap(self, backend: Backend) -> None:
        db = Driver(backend)
        parents = ["a", "b", "c", "d", "w", "x", "y", "z"]
        await db.apply(db.starting("root"), *(db.starting("root", parent) for parent in parents))
        for most in range(3, 31, 3):
            verdicts = await asyncio.gather(
                *(db.send(_spawning(db, each, f"{each}{most}", most)) for each in parents)
            )
            assert (
                sorted(each.outcome for each in verdicts) == [Outcome.APPLIED] * 3 + [Outcome.OVER_BUDGET] * 5
            )
            assert (await db.get("root")).spend.children == most

    async def test_of_two_racing_commits_that_cap_each_other_one_applies(self, backend: Backend) -> None:
        db = Driver(backend)
        for n in range(20):
            pair = f"a{n}", f"b{n}"
            await db.apply(*map(db.starting, pair))
            commits = [
                db.commit(own, spend=CHILD, max_children=((other, 1),)) for own, other in (pair, pair[::-1])
            ]
            verdicts = await asyncio.gather(*map(db.send, commits))
            assert {each.outcome for each in verdicts} == {Outcome.APPLIED, Outcome.OVER_BUDGET}
