"""Operators who rewind one run, and its rewinds, to any event. They race with each other, and may die."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import perdure
from perdure import Conflict, InvalidInput, RunEnded, ThreadBusy
from perdure import EventKind as Kind
from tests.simulation.model import is_script
from tests.simulation.process import Client, Link
from tests.simulation.tools import deed
from tests.simulation.workload import clerk, follow, plan, script

FIRST = "run-rewound"
THREAD = "rewound"
TRIES = 12

CHECKS = {
    "one_rewind_at_a_time": "A rewind starts only on an idle thread, and a rewound run's log never changes.",
    "rewind_detaches_once": "No rewind starts a detached child again, unless a person said so.",
    "rewind_shows_one_branch": "A model is shown one of a run and its rewinds.",
}


class Rewinds:
    def __init__(self, world):
        self._world = world
        self._expect = world.checks.expect
        self._visits = {}
        self._frozen = set()
        self._detached = Counter()
        self._allowed = Counter()

    async def start_runs(self, rt, labels):
        world, rng = self._world, self._world.rng
        if rng.random() < 0.4:
            run = await rt.start(clerk, script(rng, labels), id=FIRST, thread=THREAD)
        else:
            order = {"plan": ["sequence", next(labels), 0, [plan(rng, 1, labels), plan(rng, 1, labels)]]}
            run = await rt.start(follow, order, id=FIRST, thread=THREAD)
        for number in range(2):
            client = Client(world, f"operator {number}")
            self._visits[client] = world.loop.create_task(self._visit(client), context=client.context.copy())
        if rng.random() < 0.3:
            world.cancelled.add(("default", FIRST))
            await world.cancel_at_random(run)
        while not world.tables.run("default", FIRST).status.ended:
            await asyncio.sleep(0.2)
        await asyncio.sleep(0.3 * rng.random())
        with suppress(Conflict, RunEnded):
            await run.resume()

    def _family(self):
        return [run for run in self._world.tables.runs.values() if run.thread == THREAD]

    async def _visit(self, client):
        rng = self._world.rng
        async with perdure.connect(Link(client), worker=False, settings={}) as rt:
            for _ in range(TRIES):
                await asyncio.sleep(0.3 * rng.random())
                while not all(run.status.ended for run in self._family()):
                    await asyncio.sleep(0.1)
                if len(self._family()) > 2:
                    return
                original = rng.choice(self._family())
                with suppress(Conflict, ThreadBusy, InvalidInput):  # the last is for an event in a clean-up
                    await (await rt.get(original.id)).rewind(rng.randint(1, original.seq))

    @property
    def unfinished(self):
        return [each.name for each, task in self._visits.items() if not (task.done() or each.is_dead)]

    def about_to_approve(self, request):
        """Only a request that shows an earlier call is a person's word for a repeat."""
        if "part of a rewind" not in request["prompt"]:
            return
        self._world.faults["approval in a rewind"] += 1
        if "label" in request["arguments"]:
            self._world.checks.allows_repeat(request["arguments"]["label"])
        else:
            self._allowed[deed(request["arguments"]["input"])] += 1

    # The checks.

    def committed(self, commit):
        """The commit has been applied."""
        if commit.tenant != "default":
            return
        self._expect(
            "one_rewind_at_a_time", not (commit.events and commit.run_id in self._frozen), commit.run_id
        )
        for new in commit.start:
            first = json.loads(new.first.data)
            if "rewind" in first:
                others = [run for run in self._family() if run.id != new.id]
                self._expect("one_rewind_at_a_time", all(run.status.ended for run in others), new.id)
                self._frozen |= {run.id for run in others}
            elif new.agent == "notice":
                started = deed(first["input"])
                self._detached[started] += 1
                is_allowed = self._detached[started] <= 1 + self._allowed[started]
                self._expect("rewind_detaches_once", is_allowed or "rewinds" not in first, started)
        for event in commit.events:
            if event.kind == Kind.TOOL_COMPLETED and "recorded" in json.loads(event.data):
                self._world.faults["recorded result"] += 1

    def model_begins(self, messages):
        scripts = [each.text for each in messages if is_script(each)]
        self._expect("rewind_shows_one_branch", len(scripts) == len(set(scripts)), scripts)

    def at_the_end(self):
        for task in self._visits.values():
            self._expect("no_engine_error", not (task.done() and task.exception()), task)
