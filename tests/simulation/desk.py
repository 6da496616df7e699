"""A front desk, in a tenant of its own. Clients steer, interrupt, publish and erase, and may die."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import perdure
from perdure import Agent, Conflict, Context, RunNotFound, ThreadBusy, workflow
from perdure import EventKind as Kind
from perdure.kernel.core.identity import AgentId, TopicId
from perdure.testing import FunctionModel, call
from tests.simulation.loop import PROCESS
from tests.simulation.process import Client, Link

TENANT = "desk"
THREADS = ["a", "a", "b"]
READERS = ["first", "second"]

CHECKS = {
    "words_heard_once": "Steering is heard once at most, and a run that completes has missed none.",
    "interrupt_is_whole": "The commit that starts an interrupting run cancels the runs that were ahead.",
    "publication_is_whole": "A publication reaches every follower once, or none if its publisher died early.",
    "erasing_is_whole": "Only idle threads are erased, with their children, and what they follow goes too.",
    "erased_id_stays_used": "No id starts a second run, even after the first has been erased.",
}


@workflow
async def reader(ctx: Context, news: str) -> None:
    pass


@workflow
async def announce(ctx: Context, news: str) -> None:
    await ctx.publish("news", news)


async def _reply(messages):
    await PROCESS.get().passing(2)
    last = messages[-1]
    return call("announce", input=last.id) if last.role == "user" and last.text.endswith("!") else "Noted."


chatter = Agent("chatter", model=FunctionModel(_reply), tools=[announce])

AGENTS = [reader, announce, chatter]


class Desk:
    def __init__(self, world):
        self._world = world
        self._tables = world.tables
        self._expect = world.checks.expect
        self._visits = {}
        """Each client's task."""
        self._heard = Counter()
        self._started = set()
        self._ahead = {}
        """For each interrupting run, the runs that its thread had when its client began."""
        self._published = set()
        self._read = Counter()
        self._erased = set()

    async def open(self, rt):
        rt = rt.tenant(TENANT)
        for thread in READERS:
            await rt.follow(reader, "news", thread=thread)
        for thread in sorted(set(THREADS)):
            await rt.follow(chatter, "never published", thread=thread)
        for number in range(self._world.rng.randint(2, 5)):
            client = Client(self._world, f"client {number}")
            visit = self._visit(client, f"run-{number}")
            self._visits[client] = self._world.loop.create_task(visit, context=client.context.copy())

    @property
    def unfinished(self):
        waiting = [each.name for each, task in self._visits.items() if not (task.done() or each.is_dead)]
        shelves = [slip.shelf for slip in self._world.slips() if slip.tenant == TENANT]
        return waiting + [each for each in shelves if each != "prefix"]  # those are no work, and stay

    async def _visit(self, client, id):
        rng = self._world.rng
        act = rng.choice([self._steer, self._steer, self._interrupt, self._publish, self._erase])
        if self._world.focus == "publishing":
            act = self._publish
        await asyncio.sleep(0.6 * rng.random() ** 2)
        async with perdure.connect(Link(client), worker=False, settings={}) as rt:
            await act(rt.tenant(TENANT), id, rng.choice(THREADS))

    async def _say(self, rt, id, thread, busy):
        rng = self._world.rng
        words = id + rng.choice(".!")
        for _ in range(rng.randint(1, 2)):
            with suppress(Conflict, RunNotFound):  # it has been erased
                await rt.start("chatter", words, id=id, thread=thread, busy=busy)

    async def _steer(self, rt, id, thread):
        await self._say(rt, id, thread, "steer")

    async def _interrupt(self, rt, id, thread):
        self._ahead[id] = [run.id for run in self._runs_of(thread)]
        await self._say(rt, id, thread, "interrupt")

    async def _publish(self, rt, id, _):
        for _ in range(self._world.rng.randint(1, 2)):
            await rt.publish("news", id, id=id)
            self._published.add(id)

    async def _erase(self, rt, id, thread):
        await rt.start("chatter", f"{id}!", id=id, thread=thread)
        for _ in range(4):
            await asyncio.sleep(0.4 * self._world.rng.random())
            with suppress(ThreadBusy):
                await rt.delete("chatter", thread)
                break
        with suppress(Conflict):
            await rt.start("chatter", f"{id}!", id=id, thread=thread)

    def _runs_of(self, thread):
        runs = self._tables.runs.values()
        return [run for run in runs if run.address == AgentId(TENANT, "chatter", thread)]

    # The checks.

    def committed(self, commit):
        """The commit has been applied."""
        for new in commit.start:
            self._expect("erased_id_stays_used", new.id not in self._started, new.id)
            self._started.add(new.id)
            if new.agent == "reader":
                self._read[json.loads(new.first.data)["input"], new.thread] += 1
            for id in self._ahead.get(new.id, ()):
                run = self._tables.run(TENANT, id)
                is_told = not run or run.status.ended or self._world.checks.has_cancel((TENANT, id))
                self._expect("interrupt_is_whole", is_told, (new.id, id))
        run = self._tables.run(TENANT, commit.run_id)
        for event in commit.events:
            data = json.loads(event.data)
            if event.kind == Kind.RUN_STEERED:
                self._hear(data["id"])
            elif event.kind == Kind.MODEL_COMPLETED and data["step"] == 1:
                self._hear(run.id)
            elif event.kind == Kind.RUN_COMPLETED:
                unread = [each.subject for each in self._tables.unread.get((TENANT, run.id), ())]
                self._expect("words_heard_once", "steer" not in unread, (run.id, "missed steering"))
                if run.agent == "announce":
                    self._published.add(json.loads(self._tables.logs[TENANT, run.id][0].data)["input"])

    def _hear(self, id):
        self._heard[id] += 1
        self._expect("words_heard_once", self._heard[id] == 1, id)

    async def erase(self, thread, *options):
        """The backend's own `erase`, watched."""
        before = [run for run in self._tables.runs.values() if run.tenant == TENANT]
        roots = {run.id for run in self._runs_of(thread.key)}
        erased = await self._world.backend.erase(thread, *options)
        self._world.note("erase", thread.key, sorted(erased or ()))
        trees = [run for run in before if run.lineage[0] in roots]
        gone = [run for run in before if not self._tables.run(TENANT, run.id)]
        self._expect(
            "erasing_is_whole", gone in ([], trees) and all(run.status.ended for run in gone), thread
        )
        if gone:
            self._world.faults["erasure"] += 1
            self._erased.add(thread.key)
        return erased

    async def at_the_end(self):
        for task in self._visits.values():
            self._expect("no_engine_error", not (task.done() and task.exception()), task)
        for news in sorted(self._published | {news for news, _ in self._read}):
            counts = [self._read[news, thread] for thread in READERS]
            self._expect("publication_is_whole", counts == [1] * len(READERS), (news, counts))
        followers = await self._world.backend.follows.followers(TopicId(TENANT, "never published"), None, 10)
        left = self._erased & {each.key for each in followers}
        self._expect("erasing_is_whole", not left, ("still follows", left))
