"""Tenants stay apart, and awkward names and bytes are kept as they are."""

from dataclasses import replace
from itertools import pairwise

from perdure.kernel.core.identity import AgentId
from perdure.kernel.core.options import MAX_NAME_BYTES
from perdure.kernel.core.usage import Usage
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.commit import Outcome, Settlement, Transition
from perdure.kernel.runtime.records import Spend, Status
from perdure.kernel.storage.history import Entry
from perdure.testing.conformance.driver import ALL, END, NOW, Driver, entries, ids, message, request

LONGEST = "\u00e9" * (MAX_NAME_BYTES // 2)

# A locale's collation, UTF-16 or normalization would each order or merge these differently.
NAMES = [
    *("a", "B", "A", "a ", "a b", "ab", "10", "9", "_", "%", "NULL", "'\"\\", "{a,b}", "a/b"),
    *("\u00e9", "e\u0301", "\u65e5\u672c", "\uffee", "\U0001f600", LONGEST),
]
BYTES = [b"", b"\0", b"\\x00'", b"\xed\xa0\x80", bytes(range(256)) * 300]


class NameChecks:
    async def test_a_tenant_reads_nothing_of_another(self, backend: Backend) -> None:
        db = Driver(backend)
        stranger = Driver(backend, "stranger")
        await db.running("run")
        await db.write("run", open=(request("q", "run"),), deliver=(message("m", "run"),))
        assert await stranger.everything() == []
        assert await backend.runs.get("stranger", "run") is None
        assert await backend.requests.get("stranger", "q") is None
        assert await backend.events.last("stranger", "run") is None
        assert await stranger.log("run") == ()
        assert await stranger.unread("run") == []
        assert await stranger.history("run") == []
        assert await stranger.find_requests(under=("run",)) == []

    async def test_a_tenant_changes_nothing_of_another(self, backend: Backend) -> None:
        db = Driver(backend)
        stranger = Driver(backend, "stranger")
        await db.running("run")
        run = await db.write("run", open=(request("q", "run"),), deliver=(message("m", "run"),))
        before = await db.everything()
        await stranger.assert_unchanged_by(stranger.fenced(run, next=END), Outcome.NO_RUN)
        await stranger.running("own")
        await stranger.write(
            "own",
            spend=Spend(Usage(1)),
            charge=("run",),
            close=(Settlement("q", b"yes"),),
            deliver=(message("new", "run"),),
        )
        assert await db.everything() == before

    async def test_tenants_can_use_the_same_ids(self, backend: Backend) -> None:
        first = Driver(backend, "first")
        second = Driver(backend, "second")
        for db in (first, second):
            await db.running("run", alone=True)
            await db.write("run", open=(request("q", "run"),), deliver=(message("m", "run"),))
        before = await second.everything()
        await first.write(
            "run", events=entries(2, 2), consume=("m",), close=(Settlement("q", b""),), next=END
        )
        assert await second.everything() == before
        assert (await second.get("run")).turn == 1
        assert ids(await second.unread("run")) == ["m"]
        assert await second.find_requests() == ["q"]

    async def test_awkward_names_are_kept_everywhere(self, backend: Backend) -> None:
        for name in NAMES:
            db = Driver(backend, name)
            await db.running("root", name, agent=name)
            asked = request(name, "root", name, to=name)
            mail = Message(f"{name}/{name}", name, name, b"", NOW)
            run = await db.write(name, open=(asked,), deliver=(mail,), next=Transition(Status.FAILED, name))
            assert (run.address, run.lineage, run.reason) == (AgentId(name, name, name), ("root", name), name)
            assert await db.find_runs(agent=name, thread=name) == [name]
            assert list(await backend.requests.find(name, to=name, under=run.lineage, limit=ALL)) == [asked]
            assert await db.unread(name) == [replace(mail, number=1)]
            await backend.blobs.put(name, name, name, b"data")
            assert await backend.blobs.get(name, name, name) == b"data"

    async def test_ids_are_ordered_by_code_point(self, backend: Backend) -> None:
        db = Driver(backend)
        await db.apply(*(db.starting(name) for name in NAMES))
        await db.write("a", open=tuple(request(name, "a") for name in NAMES))
        ordered = sorted(NAMES)
        assert await db.find_runs() == ordered[::-1]
        assert await db.find_requests() == ordered
        for lower, higher in pairwise(ordered):
            assert await db.find_runs(1, after=higher) == [lower]
            assert await db.find_requests(1, after=lower) == [higher]
        assert await db.claimed(5) + await db.claimed() == ordered

    async def test_tenants_are_ordered_by_code_point(self, backend: Backend) -> None:
        for name in NAMES:
            await Driver(backend, name).start(name)
        ordered = sorted(NAMES)
        db = Driver(backend)
        assert await db.claimed(3, after_tenant=ordered[6]) == ordered[7:10]
        assert await db.claimed(after_tenant=ordered[9]) == ordered[10:] + ordered[:7]

    async def test_awkward_bytes_are_kept_everywhere(self, backend: Backend) -> None:
        db = Driver(backend)
        for n, data in enumerate(BYTES):
            name = f"run {n}"
            await db.running(name)
            event = Entry(2, "kind", NOW + 1e-6, data)
            asked = replace(request(name, name), data=data)
            await db.write(name, events=(event,), open=(asked,), deliver=(message("m", name, data),))
            await db.write(name, close=(Settlement(name, data, required=True),))
            assert await db.log(name, after=1) == (event,)
            assert [each.data for each in await db.unread(name)] == [data]
            assert await backend.requests.get(db.tenant, name) == replace(asked, outcome=data)
        assert await db.find_requests() == []
