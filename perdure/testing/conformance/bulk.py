"""`Backend.commit`: one commit that starts many runs or delivers many messages."""

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome
from perdure.testing.conformance.driver import ALL, Driver, ids, message, new_run

MANY = [f"{n:05}" for n in range(10_000)]


class BulkChecks:
    async def test_one_commit_starts_ten_thousand_fresh_children(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("root")
        children = tuple(new_run("root", name, fresh=True) for name in MANY)
        await db.assert_unchanged_by(db.commit("root", start=(*children, children[0])), Outcome.ID_USED)
        await db.write("root", start=children)
        assert ids(await backend.runs.beneath(db.tenant, ("root",), ALL)) == MANY

    async def test_fresh_runs_of_one_thread_still_take_turns(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.running("root")
        await db.write("root", start=tuple(new_run("root", name, thread="new", fresh=True) for name in "ba"))
        assert [(await db.get(name)).turn for name in "ba"] == [1, 2]
        assert await db.claimed() == ["b"]

    async def test_one_commit_delivers_ten_thousand_messages(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.start("run")
        run = await db.write("run", deliver=tuple(message(name, "run") for name in MANY))
        assert run.mail == len(MANY)
        assert [(each.number, each.id) for each in await db.unread("run")] == list(enumerate(MANY, 1))

    async def test_the_messages_of_one_commit_are_judged_and_numbered_in_order(
        self, backend: Backend
    ) -> None:
        db = Driver(backend)
        await db.apply(*(db.starting(run_id, thread="thread") for run_id in "ab"))
        sent = [("m", "unknown"), ("m", "b"), ("m", "a"), ("o", "a"), ("n", "b"), ("o", "a"), ("l", "a")]
        await db.write("a", deliver=tuple(message(*each) for each in sent))
        assert [(each.number, each.id) for each in await db.unread("a")] == [(1, "o"), (2, "l")]
        assert [(each.number, each.id) for each in await db.unread("b")] == [(1, "m"), (2, "n")]
