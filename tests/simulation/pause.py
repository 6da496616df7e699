"""An operator who pauses and unpauses while runs are under way, and who may die as they unpause."""

import asyncio

import perdure
from tests.simulation.process import Client, Link

CHECKS = {
    "pause_stops_effects": "Once a pause has returned, no run beneath it starts a tool or calls a model.",
    "unpause_wakes_all": "No run stays parked for a pause that has been lifted.",
}
TENANT = "default"


class Pauses:
    def __init__(self, world):
        self._world = world
        self._in_force = set()
        """The agents, or None for all, whose pause has returned, and whose unpause has not been called."""
        self._is_over = False

    async def operate(self, rt):
        world, rng = self._world, self._world.rng
        await asyncio.sleep(0.5 * rng.random() ** 2)
        for _ in range(rng.randint(1, 2)):
            agent = rng.choice([None, None, "follow", "clerk", "errand"])
            await rt.pause(agent)
            self._in_force.add(agent)
            world.fault("operator's pause")
            await asyncio.sleep(3 * rng.random() ** 2)
            self._in_force.remove(agent)
            await self._unpause(agent)
            if await rt.pauses():  # the client died before it had changed anything
                await rt.unpause(agent)
            await asyncio.sleep(0.3 * rng.random())
        self._is_over = True

    async def _unpause(self, agent):
        async def call():
            async with perdure.connect(Link(client), worker=False, settings={}) as rt:
                await rt.unpause(agent)

        client = Client(self._world, "operator")
        task = self._world.loop.create_task(call(), context=client.context.copy())
        while not (task.done() or client.is_dead):
            await asyncio.sleep(0.1)
        if task.done():
            task.result()

    def effect_begins(self, key):
        world = self._world
        if self._in_force and key[0] == TENANT:
            agents = {world.tables.runs[TENANT, id].agent for id in world.tables.runs[key].lineage}
            world.checks.expect("pause_stops_effects", self._in_force.isdisjoint({None, *agents}), key)

    def look(self):
        """Once the operator has gone and the record has no work left, nothing will wake a parked run."""
        world = self._world
        if self._is_over and not any(slip.shelf == "pauses" and slip.due for slip in world.slips()):
            parked = [run.id for run in world.tables.runs.values() if "an unpause" in run.reason]
            world.checks.expect("unpause_wakes_all", not parked, parked)
