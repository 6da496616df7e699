"""Every backend answers random operations exactly as the in-memory one does."""

import asyncio
from collections import Counter
from dataclasses import replace
from operator import attrgetter
from random import Random

import pytest
from hypothesis import HealthCheck, example, given, note, settings
from hypothesis import strategies as st

from perdure.kernel import Overlooked
from perdure.kernel.core.identity import AgentId, TopicId
from perdure.kernel.core.usage import Usage
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.backend import Claim
from perdure.kernel.runtime.commit import Commit, Fence, NewRun, Outcome, Settlement, Transition, Wakeup
from perdure.kernel.runtime.erasure import STEER, Attribution, tombstone
from perdure.kernel.runtime.records import FORMAT, RequestKind, RequestRecord, Spend, Status
from perdure.kernel.runtime.register import Slip
from perdure.kernel.storage.history import Entry
from perdure.testing.conformance.driver import ALL, alive
from tests.conftest import fresh_backend

# Few of each, so that operations collide.
TENANTS = ["t", "T", "é"]
AGENTS = ["a", "b"]
THREADS = ["x", "y"]
RUNS = ["r", "R", "r1", "r10", "r2", "ü", "😀"]
REQUESTS = ["q", "Q", "q2", "é"]
MESSAGES = ["m", "M", "n", "o", "p", "ß"]
PEOPLE = [None, "ann", "bob"]
WORKERS = ["live", "dead", "gone"]
DATA = [b"", b"\0", b"\xff\xfe", b"{}"]


class Dice(Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, value, probability=0.3):
        return value if self.chance(probability) else None

    def several(self, make, probability=0.3):
        return tuple(make() for _ in range(self.randint(1, 3))) if self.chance(probability) else ()

    def subset(self, values):
        return self.sample(values, self.randint(0, min(3, len(values))))

    def tenant(self):
        return self.choices(TENANTS, [4, 2, 1])[0]

    def time(self):
        return 1000.0 + 30 * self.randint(0, 6)

    def entry(self, seq):
        return Entry(
            seq, self.choice("kl"), self.time(), self.choice(DATA), self.chance(0.5), self.choice(DATA)
        )

    def new_run(self, *lineage):
        fresh = self.chance(0.3)
        return NewRun(
            lineage,
            self.choice(AGENTS),
            f"fresh {self.random()}" if fresh else self.choice(THREADS),
            self.entry(1),
            priority=self.randint(-1, 1),
            not_before=self.maybe(self.time(), 0.2),
            alone=self.chance(0.2),
            format=FORMAT + 1 if self.chance(0.1) else FORMAT,
            fresh=fresh,
            attribution=self.maybe(self.attribution(), 0.7),
        )

    def attribution(self):
        others = self.several(lambda: self.choice(PEOPLE[1:]), 0.2)
        return Attribution(self.choice(PEOPLE), others, self.several(lambda: self.choice(RUNS), 0.2))

    def message(self, run_id):
        if self.chance(0.1):
            return Message(f"{STEER}/{self.choice(RUNS)}", run_id, STEER, b"", self.time())
        return Message(self.choice(MESSAGES), run_id, self.choice("st"), self.choice(DATA), self.time())

    def request(self, run):
        kind, to = self.choice(list(RequestKind)), self.choice(PEOPLE)
        return RequestRecord(self.choice(REQUESTS), run.lineage, kind, to, self.time(), self.choice(DATA))

    def settlement(self):
        return Settlement(self.choice(REQUESTS), self.choice(DATA), self.chance(0.4))

    def spend(self):
        # These floats add up exactly in any order.
        usage = Usage(*(self.randint(0, 9) for _ in range(4)), self.maybe(0.25, 0.9))
        return Spend(usage, self.choice([0.0, 1.5]), self.randint(0, 1))

    def transition(self, run):
        if run.status.ended:
            return Transition(Status.QUEUED)
        if run.status is not Status.RUNNING:
            return Transition(self.choice([Status.QUEUED, Status.CANCELLED]))
        status = self.choice([status for status in Status if status is not Status.RUNNING])
        if status in (Status.WAITING, Status.BLOCKED):
            return Transition(status, "why", Wakeup(self.maybe(self.time(), 0.5), self.chance(0.3)))
        delays = status is Status.QUEUED and not run.turn
        return Transition(status, wakeup=Wakeup(self.maybe(self.time()) if delays else None))

    def start(self):
        run_id = self.choice(RUNS)
        return {
            "tenant": self.tenant(),
            "run_id": run_id,
            "start": (self.new_run(run_id),),
            "deliver": self.several(lambda: self.message(run_id), 0.1),
        }

    def from_client(self, run):
        run_id = self.choice(RUNS) if self.chance(0.2) else run.id
        takes = self.chance(0.1)
        return {
            "tenant": run.tenant,
            "run_id": run_id,
            "epoch": self.maybe(run.epoch - self.chance(0.3), 0.1),
            "unfinished": takes or self.chance(0.5),
            "close": self.several(self.settlement),
            "next": Transition(Status.QUEUED) if takes else None,
            "deliver": self.several(lambda: self.message(run_id), 0.9),
        }

    def from_worker(self, run):
        fence = Fence(run.epoch - self.chance(0.05), run.seq + self.chance(0.05))
        seqs = range(fence.seq + 1, fence.seq + self.randint(1, 4))
        return {
            "tenant": run.tenant,
            "run_id": run.id,
            "fence": fence,
            "mail": self.maybe(run.mail - self.chance(0.3) * self.choice([1, 2]), 0.5),
            "overlooked": self.maybe(Overlooked(self.choice(["", "s", "x"]), self.choice([(), ("s",)])), 0.5),
            "unfinished": self.chance(0.1),
            "max_children": self.several(lambda: (self.choice(RUNS), self.randint(0, 2)), 0.15),
            "start": self.several(lambda: self.new_run(*run.lineage, self.choice(RUNS)), 0.15),
            "events": tuple(map(self.entry, seqs)),
            "base": self.maybe(self.randint(run.base, run.seq), 0.1),
            "spend": self.maybe(self.spend()),
            "charge": tuple(self.subset([each for each in RUNS if each != run.id])),
            "consume": tuple(self.subset(MESSAGES)),
            "open": self.several(lambda: self.request(run)),
            "close": self.several(self.settlement, 0.15),
            "next": self.maybe(self.transition(run), 0.6),
            "deliver": self.several(lambda: self.message(self.choice(RUNS))),
        }

    def routine(self, run):
        """A start, an append or an ending with nothing else, which a backend may apply in bulk."""
        if run is None:
            start = self.start()
            new = replace(start["start"][0], thread=f"fresh {self.random()}", fresh=True, not_before=None)
            return {**start, "start": (new,), "deliver": ()}
        fields = self.from_worker(run)
        kept = {name: fields[name] for name in ("tenant", "run_id", "fence", "spend")}
        kept["events"] = (self.entry(fields["fence"].seq + 1),)
        if self.chance(0.5):
            kept.update(
                mail=fields["mail"], next=Transition(self.choice([Status.COMPLETED, Status.FAILED]), "end")
            )
        return kept


class Pair:
    """The backend under test beside the reference. `seen` counts what the operations came to."""

    def __init__(self, backend, reference, seen):
        self.backend, self.reference, self.seen = backend, reference, seen
        self.sent = []

    async def ask(self, method, *args, shape=None, **options):
        note(f"{method}(*{args}, **{options})")
        answers = [
            await attrgetter(method)(each)(*args, **options) for each in (self.backend, self.reference)
        ]
        answer, expected = map(shape, answers) if shape else answers
        assert answer == expected
        self.seen[method] += bool(expected)
        return expected

    async def runs(self):
        return [run for tenant in TENANTS for run in await self.reference.runs.find(tenant, limit=ALL)]

    async def next_commit(self, dice):
        runs = await self.runs()
        if not runs or dice.chance(0.25):
            fields = dice.start()
        elif dice.chance(0.1):
            return dice.choice(self.sent[-5:])
        elif dice.chance(0.3):
            fields = dice.from_client(dice.choice(runs))
        else:
            [run] = dice.choices(runs, [8 if run.status is Status.RUNNING else 1 for run in runs])
            fields = dice.from_worker(run)
        return Commit(id=f"commit {len(self.sent)}", at=dice.time(), **fields)

    async def next_routine(self, dice):
        running = [run for run in await self.runs() if run.status is Status.RUNNING]
        fields = dice.routine(dice.choice([None, *running, *running]))
        return Commit(id=f"commit {len(self.sent)}", at=dice.time(), **fields)

    async def commit(self, dice):
        """The reference takes a batch's commits one by one, so that each can build on the last."""
        batch, expected = [], []
        make = self.next_routine if dice.chance(0.2) else self.next_commit
        for _ in range(dice.choice([1, 1, 2, 6])):
            commit = await make(dice)
            self.sent.append(commit)
            batch.append(commit)
            expected += await self.reference.commit([commit])
        note(f"commit({batch})")
        assert list(await self.backend.commit(batch)) == expected
        self.seen.update(verdict.outcome for verdict in expected)

    async def claim(self, dice):
        agents = {agent: dice.maybe(dice.randint(1, 3)) for agent in AGENTS if dice.chance(0.8)}
        claim = Claim(worker=dice.choice(WORKERS), agents=agents, limit=dice.randint(1, 4), now=dice.time())
        claim = replace(
            claim, after_tenant=dice.choice(["", *TENANTS]), format=dice.randint(FORMAT, FORMAT + 1)
        )
        claim = replace(claim, families=dice.maybe({Claim.family(dice.tenant(), dice.choice(THREADS))}, 0.1))
        leases = await self.ask("scheduler.claim", claim, shape=list)
        self.seen["recovered"] += sum(lease.recovered for lease in leases)

    async def reap(self, dice):
        await self.ask("scheduler.reap", dice.choice(WORKERS), dice.time())

    async def started(self, dice):
        await self.ask("scheduler.started", set(dice.subset(AGENTS)), dice.time())

    async def erase(self, dice):
        thread = AgentId(dice.tenant(), dice.choice(AGENTS), dice.choice(THREADS))
        await self.ask(
            "runs.threads", AgentId(thread.tenant, dice.choice(["", "a"]), "x"), dice.time(), 2, shape=list
        )
        await self.ask("scheduler.stranded", {thread.name: dice.randint(1, 2)}, 3, shape=list)
        await self.ask("erase", thread, dice.maybe(dice.time()), dice.randint(1, 3))
        digests = [tombstone(thread.tenant, run_id) for run_id in RUNS]
        await self.ask("erasure.tombstoned", thread.tenant, digests, shape=set)

    async def attribute(self, dice):
        tenant, after = dice.tenant(), dice.choice(["", "r"])
        await self.ask(
            "erasure.unattributed", tenant, dice.chance(0.5), after, dice.randint(1, 3), shape=list
        )
        await self.ask("erasure.attribute", tenant, {id: dice.attribution() for id in dice.subset(RUNS)})
        await self.ask("erasure.runs_of", tenant, dice.choice(PEOPLE[1:]), shape=list)
        await self.ask("erasure.tenants", dice.choice(["", *TENANTS]), dice.randint(1, 3), shape=list)

    async def blob(self, dice):
        place = dice.tenant(), dice.choice(RUNS[:2]), dice.choice("kl")
        if dice.chance(0.7):
            await self.ask("blobs.put", *place, repr(place).encode())
        else:
            await self.ask("blobs.delete", *place)
        await self.ask("blobs.get", dice.tenant(), *place[1:])

    async def follow(self, dice):
        tenant, topic = dice.tenant(), dice.choice("kl")
        follower, after = (
            AgentId(tenant, dice.choice(AGENTS), dice.choice(["", *THREADS])) for _ in range(2)
        )
        if dice.chance(0.7):
            await self.ask("follows.follow", follower, topic)
        else:
            await self.ask("follows.unfollow", follower, dice.maybe(topic, 0.6))
        for name in "kl":
            await self.ask(
                "follows.followers", TopicId(tenant, name), dice.maybe(after), dice.randint(1, 4), shape=list
            )

    async def slip(self, dice):
        place = dice.tenant(), dice.choice("kl"), dice.choice(RUNS[:2])
        stored = await self.ask("register.get", *place)
        stamp = stored.stamp if stored and dice.chance(0.6) else dice.maybe(dice.choice("123"))
        if dice.chance(0.7):
            slip = Slip(*place, dice.choice("123"), dice.choice(DATA), dice.maybe(dice.time(), 0.7))
            await self.ask("register.put", slip, stamp)
        else:
            await self.ask("register.remove", *place, stamp)
        await self.ask(
            "register.find", *place[:2], dice.choice(["", *RUNS[:2]]), dice.randint(1, 2), shape=list
        )
        await self.ask("register.due", dice.time(), dice.randint(1, 4), shape=list)

    async def read(self, dice):
        tenant, run_id, after, limit = (
            dice.tenant(),
            dice.choice(RUNS),
            dice.randint(0, 3),
            dice.randint(1, 4),
        )
        agent, thread = dice.choice(AGENTS), dice.choice(THREADS)
        run = await self.ask("runs.get", tenant, run_id)
        if run:
            await self.ask("journal.load", run, shape=list)
        await self.ask("events.read", tenant, run_id, after, limit, shape=list)
        await self.ask("events.last", tenant, run_id)
        await self.ask("inbox.unread", tenant, run_id, after, limit, shape=list)
        await self.ask("inbox.recipient", AgentId(tenant, agent, thread), dice.choice(MESSAGES))
        cursor = dice.choice(["", run_id]), after
        await self.ask("inbox.dead", tenant, dice.subset(["", "s", "t", "S"]), cursor, limit, shape=list)
        await self.ask("runs.beneath", tenant, run.lineage[:after] if run else (run_id,), limit, shape=list)
        before = dice.maybe((dice.randint(1, 3), dice.randint(0, 4)), 0.6)
        await self.ask("history.read", AgentId(tenant, agent, thread), before, limit, shape=list)
        await self.ask("scheduler.held", dice.choice(WORKERS), shape=Counter)
        await self.ask("requests.get", tenant, dice.choice(REQUESTS))
        await self.ask(
            "runs.find",
            tenant,
            statuses=dice.maybe(set(dice.subset(list(Status)))),
            agent=dice.maybe(agent),
            thread=dice.maybe(thread),
            after=dice.maybe(run_id),
            limit=limit,
            shape=list,
        )
        await self.ask(
            "requests.find",
            tenant,
            kind=dice.maybe(dice.choice(list(RequestKind))),
            to=dice.choice(PEOPLE),
            under=run.lineage[:after] if run else (),
            after=dice.maybe(dice.choice(REQUESTS)),
            limit=limit,
            shape=list,
        )

    async def compare_everything(self):
        for tenant in TENANTS:
            for request_id in REQUESTS:
                await self.ask("requests.get", tenant, request_id)
            for run in await self.ask("runs.find", tenant, limit=ALL, shape=list):
                self.seen[run.status] += 1
                await self.ask("events.read", tenant, run.id, 0, ALL, shape=list)
                await self.ask("inbox.unread", tenant, run.id, 0, ALL, shape=list)


OPERATIONS = {
    Pair.commit: 20,
    Pair.claim: 8,
    Pair.read: 6,
    Pair.reap: 1,
    Pair.started: 1,
    Pair.blob: 1,
    Pair.erase: 3,
    Pair.attribute: 2,
    Pair.follow: 2,
    Pair.slip: 4,
}
# Each of these must have given something, or the comparison was of empty answers.
ANSWERS = [
    *("events.read", "events.last", "journal.load", "inbox.unread", "history.read", "blobs.get"),
    *("runs.get", "runs.find", "requests.get", "requests.find"),
    *("scheduler.claim", "scheduler.reap", "scheduler.held", "recovered"),
    *("erase", "runs.threads", "scheduler.stranded"),
    *("erasure.tombstoned", "erasure.unattributed", "erasure.runs_of", "erasure.tenants"),
    *("inbox.recipient", "inbox.dead", "runs.beneath", "follows.followers"),
    *("register.get", "register.find", "register.due", "register.put", "register.remove"),
]


async def play(kind, folder, seeds, seen):
    async with (
        fresh_backend(kind, folder) as backend,
        fresh_backend("memory", folder) as reference,
        alive(backend, "live"),
        alive(reference, "live"),
    ):
        pair = Pair(backend, reference, seen)
        # Each seed is one operation. Zero is none, so a failure shrinks to the few that matter.
        for position, seed in enumerate(seeds):
            if seed:
                dice = Dice(f"{position} {seed}")
                [operation] = dice.choices(list(OPERATIONS), OPERATIONS.values())
                await operation(pair, dice)
        await pair.compare_everything()


@pytest.mark.every_backend
@pytest.mark.slow
def test_a_backend_answers_as_the_in_memory_one_does(kind, tmp_path):
    seen = Counter()

    # Hypothesis mixes in constants from the source that is loaded, so its draws change with unrelated edits.
    # These two examples reach every outcome, status and answer by themselves.
    @example([1] * 100)
    @example([40] * 100)
    @settings(max_examples=13, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.integers(0, 2**16), min_size=100, max_size=100))
    def agree(seeds):
        asyncio.run(play(kind, tmp_path, seeds, seen))

    agree()
    assert [each for each in [*Outcome, *Status, *ANSWERS] if not seen[each]] == []
