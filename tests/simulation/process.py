"""One process, and its unreliable view of the shared backend."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import Context

from perdure import Unavailable
from tests.simulation.loop import PROCESS

LEASE = 1
PORTS = ["events", "journal", "inbox", "history", "runs", "requests", "blobs", "follows", "meter", "register"]
PORTS += ["erasure", "catalog"]
DELAYS = [0, 0, 0, 0, 0.001, 0.004, 0.02, 0.1]
WORKER_FAULTS = ["death", "death", "pause", "pause", "partition", "shutdown"]


class Process:
    def __init__(self, world, name, mortal, build=None):
        self.world, self.name, self.mortal, self.build = world, name, mortal, build
        self.stopping, self.cut_until = asyncio.Event(), 0
        self.worker = None
        """The id under which it holds leases."""
        self.context = Context()
        self.context.run(PROCESS.set, self)

    async def passing(self, danger=1.0):
        """A point at which time may pass, and a fault may strike."""
        world = self.world
        if self.mortal and world.strikes("worker", danger):
            self._suffer(world.rng.choice(WORKER_FAULTS))
            await asyncio.sleep(0)
        if world.rng.random() < danger and (delay := world.rng.choice(DELAYS)):
            await asyncio.sleep(delay * world.rng.random())

    async def may_stall(self):
        """A pause that outlasts the lease and `quiet`. Chance alone seldom puts one just before an effect."""
        if self.world.strikes("worker", 1):
            self._suffer("pause", least=2.5)
            await asyncio.sleep(0)

    def _suffer(self, fault, least=0.2):
        world, loop = self.world, self.world.loop
        seconds = LEASE * world.rng.uniform(least, 3)
        world.fault(fault)
        if fault == "partition":
            self.cut_until = loop.now + seconds
        elif fault == "pause":
            loop.freeze(self)
            loop.call_later(seconds, loop.thaw, self, context=Context())
        else:
            if not self.stopping.is_set():
                loop.call_later(world.rng.random(), world.add_worker, self.build, context=Context())
            self.stopping.set()
            if fault == "death":
                world.dead.add(self)
                loop.freeze(self)

    async def remote(self, name, call, args, kwargs, danger):
        world = self.world
        await self.passing(danger)
        if world.loop.now < self.cut_until:
            raise Unavailable("The database cannot be reached.")
        if name == "commit" and world.strikes("network", 0.5):
            world.fault("late commit")
            world.land_later(*args)
            raise Unavailable("The call timed out.")
        if world.strikes("network", danger):
            world.fault("failed commit" if name == "commit" else "failed call")
            raise Unavailable("The call did not arrive.")
        answer = await call(*args, **kwargs)
        await self.passing(1 if name == "claim" and answer else danger)
        if world.strikes("network", 1 if name == "claim" and answer else danger):
            world.fault("lost reply")
            raise Unavailable("The reply was lost.")
        return answer


class Client(Process):
    """A client that may die, and is not replaced."""

    def __init__(self, world, name):
        super().__init__(world, name, mortal=False)
        self.is_dead = False

    async def passing(self, danger=1.0):
        if self.world.strikes("worker", 4 * danger):  # it makes few calls, and would seldom die otherwise
            self.world.fault("client death")
            self.is_dead = True
            self.world.loop.freeze(self)
            await asyncio.sleep(0)
        await super().passing(danger)


class Port:
    def __init__(self, process, real):
        self._process, self._real = process, real

    def __getattr__(self, name):
        # Most calls are idle polls, where a fault shows little.
        danger = 0.05 if name in ("readmit", "reap", "held", "due", "find") else 0.5
        call, remote = getattr(self._real, name), self._process.remote
        setattr(self, name, lambda *args, **kwargs: remote(name, call, args, kwargs, danger))
        return getattr(self, name)


class SchedulerPort(Port):
    shows_presence = True

    async def is_present(self, worker):
        return await self._process.remote("is_present", self._is_present, (worker,), {}, 0.5)

    async def _is_present(self, worker):
        """A paused process is still inside its heartbeat. So is a dead one here, as it is only frozen."""
        dead = any(each.worker == worker for each in self._process.world.dead)
        return not dead and await self._real.is_present(worker)

    @asynccontextmanager
    async def heartbeat(self, worker):
        self._process.worker = worker.id
        async with self._real.heartbeat(worker) as beat:

            async def watched():
                self._process.world.deploy.beats(self._process)
                await beat()

            yield lambda: self._process.remote("beat", watched, (), {}, 0.05)

    async def claim(self, claim):
        return await self._process.remote("claim", self._claim, (claim,), {}, 0.05)

    async def _claim(self, claim):
        leases = await self._real.claim(claim)
        self._process.world.deploy.claimed(leases)
        return leases


class Link:
    """The `Backend` that a process connects to. It is its own notifier."""

    def __init__(self, process):
        self._process, self._world, backend = process, process.world, process.world.backend
        for name in PORTS:
            setattr(self, name, Port(process, getattr(backend, name)))
        self.scheduler, self.notifier = SchedulerPort(process, backend.scheduler), self
        self.erase = Port(process, process.world.desk).erase

    async def commit(self, commits):
        return await self._process.remote("commit", self._world.commit, (commits,), {}, 1)

    def listen(self, listener, hear):
        self._world.listeners[listener] = self._process, hear
        return lambda: self._world.listeners.pop(listener)

    def send(self, hint, sender):
        world = self._world
        if hint.kind not in ("work", "mail", "cancel"):  # the others are for readers, and there are none
            return
        for listener, (process, hear) in world.listeners.items():
            if listener == sender or not process.mortal:
                continue
            if world.rng.random() < world.deafness:  # also when healed, as polling alone must do
                world.faults["lost wake-up"] += 1
            else:
                world.loop.call_later(world.rng.choice(DELAYS), hear, hint, context=process.context)
