"""One seed: workers, a client and people on one backend, first with faults and then without."""

import asyncio
import hashlib
import json
import logging
import random
from collections import Counter
from contextlib import suppress
from contextvars import Context
from datetime import UTC, datetime
from itertools import count

import perdure
from perdure import AlreadySettled, Budget, Conflict, EventKind, RunEnded
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.testing import check_replay
from tests.simulation import deploy, desk, outage, pause, rewind, workload
from tests.simulation.checks import Checks
from tests.simulation.loop import PROCESS, Loop, Stuck, controlled
from tests.simulation.process import LEASE, Link, Process
from tests.simulation.tools import QUIET
from tests.simulation.workload import clerk, follow, plan, script

AGENTS = [*workload.AGENTS, *desk.AGENTS, outage.patient]

EPOCH = datetime(2030, 1, 1, 0, 0, 59, tzinfo=UTC).timestamp()
TICK = "tick@2030-01-01T00:01:00Z"
FAULTY_SECONDS, HEALED_SECONDS = 5, 50
RATES = {
    "worker": [0.005, 0.02, 0.04],
    "network": [0, 0.03, 0.15],
    "model": [0, 0.1, 0.4],
    "tool": [0, 0.3, 0.6],
}
SCENES = [*["desk"] * 3, "deploy", "outage", "pause", "rewind", *[None] * 6]
"""What a seed has besides users with random plans, of whom it then has fewer."""
RESUMES = 2
FAILED_CALLS = (EventKind.TOOL_FAILED, EventKind.CHILD_FAILED)


class World:
    def __init__(self, seed, focus=None):
        self.focus = focus
        self.seed, self.rng, self.loop, self.backend = seed, random.Random(seed), Loop(), InMemoryBackend()
        self.rates = {kind: self.rng.choice(rates) for kind, rates in RATES.items()}
        if focus == "stalls":
            self.rates = dict.fromkeys(RATES, 0) | {"worker": 0.06}
        self.deafness = self.rng.choice([0, 0.3, 1])
        self.checks, self.trace, self.faults = Checks(self), [], Counter()
        self.listeners, self.cancelled, self.dead = {}, set(), set()
        self.voided = set()
        """The attempts that a person has called off."""
        self.over, self.tool_began = False, asyncio.Event()
        self.tables, self._workers = self.backend._tables, count(1)
        self._labels = {tenant: map(f"{tenant}:{{}}".format, count()) for tenant in ("default", "other")}
        self.budgets = {}
        self._errands, self._seen = [], set()
        self.desk, self.deploy, self.outage = desk.Desk(self), deploy.Deploy(self), outage.Outage(self)
        self.pauses = pause.Pauses(self)
        self.rewinds = rewind.Rewinds(self)
        self._limits = self.rng.choice([{}, {}, outage.LIMITS])

    @property
    def digest(self):
        return hashlib.sha256(repr(self.trace).encode()).hexdigest()

    def note(self, *what):
        if not self.over:
            self.trace.append((self.loop.now, getattr(PROCESS.get(), "name", "-"), *what))

    def strikes(self, kind, danger):
        return (
            self.loop.now < FAULTY_SECONDS and self.rng.random() < self.rates[kind] * danger and not self.over
        )

    def fault(self, name):
        self.faults[name] += 1
        self.note("FAULT", name)

    def take_effect_later(self, attempt, label):
        """The request is on its way, whatever becomes of its sender."""

        async def land():
            await asyncio.sleep(QUIET * self.rng.uniform(0.3, 1))
            if attempt not in self.voided:
                self.checks.takes_effect(attempt, label)

        self._errands.append(self.loop.create_task(land(), context=Context()))

    def land_later(self, commits):
        """The network still holds them, whatever becomes of their sender."""

        async def land():
            await self._linger(2 * LEASE)
            await self.commit(commits)

        self._errands.append(self.loop.create_task(land(), context=Context()))

    def _foreign(self, tenant):
        return [run for run in self.tables.runs.values() if run.tenant != tenant]

    async def commit(self, commits):
        verdicts = []
        for commit in commits:
            before = self.tables.run(commit.tenant, commit.run_id)
            foreign = self._foreign(commit.tenant)
            [verdict] = await self.backend.commit([commit])
            self.checks.expect("tenants_stay_apart", foreign == self._foreign(commit.tenant), commit.id)
            events = [(each.seq, str(each.kind), each.data) for each in commit.events]
            mail = [(each.run_id, each.subject) for each in commit.deliver]
            status = commit.next and str(commit.next.status)
            self.note("commit", commit.id, commit.run_id, str(verdict.outcome), status, events, mail)
            self.checks.committed(commit, verdict, before)
            if commit.tenant == desk.TENANT and verdict.outcome == "applied":
                self.desk.committed(commit)
            if verdict.outcome == "applied":
                self.rewinds.committed(commit)
            verdicts.append(verdict)
        return verdicts

    def slips(self):
        return [slip for shelf in self.backend.register._shelves.values() for slip in shelf.values()]

    def add_worker(self, build):
        if not self.over:
            process = Process(self, f"worker {next(self._workers)}", mortal=True, build=build)
            self.loop.create_task(self._work(process), context=process.context.copy())

    async def _work(self, process):
        settings = {
            "lease": LEASE,
            "poll": 0.5,
            "drain": self.rng.choice([0.05, 2]),
            "keep_parked": self.rng.choice([0, 5, 5]),
            "concurrency": self.rng.choice([1, 100, 100]),
            "limits": self._limits,
        }
        agents = [*AGENTS, deploy.BUILDS[process.build]]
        async with perdure.connect(Link(process), agents=agents, settings=settings):
            await process.stopping.wait()

    async def _linger(self, most):
        await asyncio.sleep(most * self.rng.random() ** 2)

    async def _use(self, rt, tenant, id):
        rng, rt, signals, labels = self.rng, rt.tenant(tenant), 0, self._labels[tenant]
        if rng.random() < 0.4:
            agent, input = clerk, script(rng, labels)
        else:
            signals = rng.choice([0, 0, 1, 3])
            agent, input = follow, {"plan": plan(rng, rng.randint(1, 2), labels), "signals": signals}
        if self.focus in workload.PLANS:
            signals = 0
            agent, input = follow, {"plan": workload.PLANS[self.focus](labels)}
        options = rng.choice([{}, {}, {}, {}, {"delay": 0.3}, {"busy": "interrupt"}])
        if rng.random() < 0.25:
            cap = {"tokens": rng.randint(1, 6)} if agent is clerk else {"children": rng.randint(0, 2)}
            options["budget"] = self.budgets[tenant, id] = Budget(**cap)
        thread = rng.choice(["shared", "shared", id])
        if "busy" in options:
            self.cancelled |= {(tenant, f"run{number}{end}") for number in range(3) for end in ("", "+")}
        await self._linger(0.5)
        for _ in range(rng.randint(1, 2)):
            run = await rt.start(agent, input, id=id, thread=thread, **options)
        if rng.random() < 0.3:
            self.cancelled.add((tenant, id))
            self._errands.append(asyncio.create_task(self.cancel_at_random(run)))
        with suppress(RunEnded):  # a run that has missed a signal is not resumed, as it would wait for ever
            for number in range(signals):
                await self._linger(0.3)
                for name in rng.choice([[None], [f"s{number}"] * 2]):
                    await run.signal("go", number, id=name)
            await self._resume(run, (tenant, id))
        if agent is clerk and rng.random() < 0.5 and self.checks.events((tenant, id), *FAILED_CALLS):
            once_more = json.dumps([next(labels), json.loads(input)[1]])
            await rt.start(clerk, once_more, id=f"{id}+", thread=thread)

    async def _resume(self, run, key):
        """Wait until the run has ended, and resume it if it has failed."""
        for left in range(RESUMES, -1, -1):
            while not self.tables.runs[key].status.ended:
                await asyncio.sleep(0.2)
            if left and self.tables.runs[key].status == "failed":
                with suppress(Conflict):  # its thread has a later run
                    await run.resume()

    async def cancel_at_random(self, run):
        await self._linger(1)
        if self.rng.random() < 0.6:  # chance alone seldom hits a call in flight
            self.tool_began.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.tool_began.wait()
        await run.cancel(force=self.rng.random() < 0.3)

    async def _decide(self, rt, key, request):
        await self._linger(2 if request.kind == "approval" else 0.6)
        rt, data = rt.tenant(key[0]), json.loads(request.data)
        with suppress(AlreadySettled):
            if request.kind == "question":
                outcome = "answered"
                await rt.answer(request.id, data["prompt"])
            elif request.kind == "approval":
                outcome = self.rng.choice(["approved", "approved", "denied"])
                if outcome == "approved":
                    self.rewinds.about_to_approve(data)
                await (rt.approve if outcome == "approved" else rt.deny)(request.id)
            else:
                label = data["arguments"]["label"]
                outcome = self._look_into(key[0], request.lineage[-1], data)
                await rt.resolve(request.id, outcome, result=label)
            if request.kind != "doubt":
                self.checks.decisions.append((key, outcome))

    def _look_into(self, tenant, run_id, doubt):
        """A truthful person's word on the one attempt that a doubt names."""
        about = doubt.get("about") or {**doubt, "run": run_id}
        attempt = (tenant, about["run"], about["key"], about["attempt"])
        if about.get("done") and self.rng.random() < 0.2:
            self.checks.allows_repeat(doubt["arguments"]["label"])
            return "retry"
        if about.get("done") or attempt in self.checks.effects:
            return "done"
        self.voided.add(attempt)  # to say that it has not happened is to promise that it no longer can
        return self.rng.choice(["retry", "retry", "retry", "failed"])

    async def _attend(self, rt):
        """What people do: two compete for each approval, and one resumes a run that crashed its workers."""
        for key, request in self.tables.requests.items():
            if key not in self._seen:
                self._seen.add(key)
                for _ in range(1 + (request.kind == "approval")):
                    self._errands.append(asyncio.create_task(self._decide(rt, key, request)))
        for run in list(self.tables.runs.values()):
            if run.status == "blocked" and "crashed its worker" in run.reason:
                with suppress(RunEnded):
                    await (await rt.tenant(run.tenant).get(run.id)).resume()

    async def _main(self):
        client, rng, expect = Process(self, "client", mortal=False), self.rng, self.checks.expect
        PROCESS.set(client)
        for _ in range(rng.randint(2, 3)):
            self.add_worker(next(self.deploy.builds))
        async with perdure.connect(Link(client), agents=AGENTS, worker=False, settings={}) as rt:
            if scheduled := rng.random() < 0.25:
                order = {"plan": plan(rng, 0, self._labels["default"])}
                await rt.schedule("tick", follow, order, cron="0-1 0 * * *")
                scheduled = self.loop.now < 1
            scene = rng.choice(SCENES)
            if self.focus:
                scene = self.focus if self.focus in SCENES else {"publishing": "desk"}.get(self.focus)
            if scene == "desk":
                await self.desk.open(rt)
            elif scene == "deploy":
                self._errands.append(asyncio.create_task(self.deploy.start_runs(rt, self._labels["default"])))
            elif scene == "rewind":
                self._errands.append(
                    asyncio.create_task(self.rewinds.start_runs(rt, self._labels["default"]))
                )
            elif scene == "outage":
                self._errands.append(asyncio.create_task(self.outage.start_runs(rt)))
            elif scene == "pause":
                self._errands.append(asyncio.create_task(self.pauses.operate(rt)))
            users = rng.randint(0, 1) if scene not in (None, "pause") else rng.randint(1, 3)
            tenants = [rng.choice(["default", "default", "default", "other"]) for _ in range(users)]
            for index, tenant in enumerate(tenants):
                number = tenants[:index].count(tenant)  # so both tenants use the same ids
                self._errands.append(asyncio.create_task(self._use(rt, tenant, f"run{number}")))
            while (left := self._unfinished(scheduled)) and not self.checks.violations:
                if self.loop.now > FAULTY_SECONDS + HEALED_SECONDS:
                    return expect(
                        "schedule_fires_once" if left == [TICK] else "every_run_finishes", False, left
                    )
                await asyncio.sleep(0.2)
                self.pauses.look()
                await self._attend(rt)
            if not left:
                await self._judge()
        return None

    def _unfinished(self, scheduled):
        runs = self.tables.runs
        left = [(run.id, str(run.status), run.reason) for run in runs.values() if not run.status.ended]
        left += ["a client's call" for task in self._errands if not task.done()]
        left += self.desk.unfinished + self.rewinds.unfinished
        return left + [TICK] * (scheduled and ("default", TICK) not in runs)

    async def _judge(self):
        expect, runs = self.checks.expect, list(self.tables.runs.values())
        for task in self._errands:
            expect("no_engine_error", not task.exception(), repr(task.exception()))
        self.outage.at_the_end()
        self.rewinds.at_the_end()
        self.checks.at_the_end()
        await self.desk.at_the_end()
        ticks = [run.id for run in runs if len(run.lineage) == 1 and not run.id.startswith("run")]
        expect("schedule_fires_once", ticks in ([], [TICK]), ticks)
        runs = [run for run in runs if run.agent != "billing"]  # which only its own build can replay
        if not runs:
            return
        run = self.rng.choice(runs)  # one a seed, as these cost as much as the run did
        async with perdure.connect(self.backend, agents=AGENTS, worker=False, settings={}) as rt:
            rt = rt.tenant(run.tenant)
            findings = (await rt.verify(run.id)).findings
            expect("log_is_whole", not findings, findings)
            try:
                await check_replay(await rt.get(run.id))
            except AssertionError as error:
                expect("replay_agrees", False, error)

    def run(self):
        def complain(problem):
            self.checks.expect("no_engine_error", False, problem)

        def hear(record):
            if record.levelno >= logging.ERROR or record.exc_info:
                complain(record.getMessage())

        logger = logging.getLogger("perdure")
        logger.addFilter(hear)
        self.loop.set_exception_handler(lambda _, about: complain((about["message"], about.get("exception"))))
        with controlled(self.loop, self.seed, EPOCH):
            try:
                self.loop.run(self._main())
            except Stuck:
                self.checks.expect("every_run_finishes", False, "The engine spins.")
            finally:
                self.over = True
                self.loop.unwind()
                logger.removeFilter(hear)
        return self


def simulate(seed, focus=None):
    """`focus` is one of `SCENES` or `workload.PLANS`, or "publishing". It makes a rare situation common."""
    return World(seed, focus).run()
