"""Rate and queue limits on clients' starts, signals and publications.

Counting a queue and then adding to it would let many clients through at once. So a request takes its share
of each rate and a place in each of its queues in one atomic step of the backend's meter, and only then
stores its work.

- The place is given up afterwards, because stored work is counted in the queue itself.
- The share of a rate is given back only if nothing was stored.
- A request that repeats stored work is never refused, so a client can always retry safely.
"""

import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace

from perdure.fabric.commands import control, starting, steering
from perdure.fabric.commands.access import Access
from perdure.fabric.commands.starting import Start, Started
from perdure.fabric.limits.quotas import RECOUNT, Quotas
from perdure.fabric.storage.store import Store, new_id
from perdure.fabric.storage.subjects import SIGNAL, STEER
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.errors import Refused, Unavailable
from perdure.kernel.core.identity import AgentId, Caller
from perdure.kernel.core.options import checked_name
from perdure.kernel.runtime.meter import Backlog, Charge

MINUTE = 60
"""The window of a rate, and how long a place stays taken if its process dies."""

SHORT_QUEUE = 1000
"""A tenant's queue with a limit up to this is counted at each start. A longer one would take too long to
count, and is estimated.
"""


@dataclass
class _Ticket:
    """The names of the limits that a request meets, each with whom it limits."""

    rates: dict[str, str]
    queues: dict[str, Backlog]
    spends: bool = True
    """Whether the work may call models, and so is refused once a spending cap is used up."""
    stored: bool = True
    """Cleared if the request turns out to store nothing."""


class Admission:
    """Admission for one tenant's callers on one transport. Without a transport, they are in process."""

    def __init__(self, quotas: Quotas, tenant: str, access: Access) -> None:
        self._quotas = quotas
        self._store = quotas.store
        self.tenant = tenant
        self.access = access
        self.transport = access.transport
        self._limits = quotas.limits.traffic(tenant, access.transport)
        self._spending = quotas.spending(tenant)

    async def start(self, asked: Start) -> Started:
        store = self._store
        tenant = self.tenant
        if not (self._limits or self._spending.caps):
            return await starting.start(store, tenant, asked)
        ticket = _Ticket(self._rates(asked.data["caller"]), await self._queues(asked))
        async with self._admitted(ticket, lambda: self._repeats(asked)):
            started = await starting.start(store, tenant, asked)
            ticket.stored = started.new or started.id != asked.id
            return started

    async def signal(self, run_id: str, name: str, value: object, id: str | None) -> None:
        store = self._store
        tenant = self.tenant
        if not self._limits or (run := await store.run(tenant, run_id)).status.ended:
            return await control.signal(store, tenant, run_id, name, value, id)

        async def repeats() -> bool:
            if id is None:
                return False
            message = f"{run_id}/{SIGNAL}" + checked_name(id, "The signal's id")
            return bool(await store.inbox.recipient(run.address, message))

        # A signal may be what lets a run end, so a spent cap does not keep it out.
        async with self._admitted(_Ticket(self._rates(None), _unread(run_id), spends=False), repeats):
            return await control.signal(store, tenant, run_id, name, value, id)

    async def publish(self, caller: Caller, publish: Callable[[], Awaitable[int]]) -> int:
        async with self._admitted(_Ticket(self._rates(caller), {"runs_per_tenant": Backlog()})):
            return await publish()

    def rewinding(self, caller: Caller) -> AbstractAsyncContextManager[None]:
        """A rewind counts as a start by the original's caller."""
        return self._admitted(_Ticket(self._rates(caller), {"runs_per_tenant": Backlog()}))

    async def count(self, caller: Caller) -> None:
        """Take a share of the rates for other work, such as a fork."""
        await self._take(_Ticket(self._rates(caller), {}, spends=False))

    def _rates(self, caller: Caller | None) -> dict[str, str]:
        callers = {"caller_per_minute": caller.id} if caller else {}
        return {**callers, "transport_per_minute": self.transport or "", "tenant_per_minute": ""}

    async def _queues(self, asked: Start) -> dict[str, Backlog]:
        """The queues that this start would lengthen, by the name of their limit."""
        queues = {"runs_per_tenant": Backlog()}
        if asked.thread is not None and asked.busy is Busy.STEER and self._limits:
            runs = await control.unfinished(self._store, AgentId(self.tenant, asked.agent, asked.thread))
            return next((_unread(run.id) for run in runs if run.admitted), queues)
        if asked.thread is not None and asked.busy is Busy.QUEUE:  # the others leave no queue behind
            queues["runs_per_thread"] = Backlog(asked.agent, asked.thread)
        return queues

    async def _repeats(self, asked: Start) -> bool:
        """Whether this start has been stored before, as a run or as steering."""
        store = self._store
        if await store.runs.get(self.tenant, asked.id):
            return True
        if asked.busy is not Busy.STEER or asked.thread is None:
            return False
        thread = AgentId(self.tenant, asked.agent, asked.thread)
        return bool(await store.inbox.recipient(thread, steering.message_id(asked.id)))

    @asynccontextmanager
    async def _admitted(
        self, ticket: _Ticket, repeats: Callable[[], Awaitable[bool]] | None = None
    ) -> AsyncIterator[None]:
        """Hold the ticket's shares and places while the block stores the work. Raises `Refused`."""
        taken: list[Charge] = []
        try:
            if not (repeats and await repeats()):
                taken = await self._take(ticket)
        except Refused:
            if not (repeats and await repeats()):  # an equal request may have just taken the last place
                raise
        try:
            yield
        except Exception:
            ticket.stored = False
            raise
        finally:
            back = [each for each in taken if each.backlog or not ticket.stored]
            await self._give_back(back)

    async def _take(self, ticket: _Ticket) -> list[Charge]:
        """Take all that the ticket needs, or nothing. Returns what was taken. Raises `Refused`."""
        store = self._store
        limits = self._limits
        if ticket.spends and (spent := await self._spending.spent()):
            raise self._refusal(f"Tenant {self.tenant}", spent.name, spent.cap, spent.until)
        queues = dict(ticket.queues)
        estimate = None
        name = "runs_per_tenant"
        if limits.get(name, 0) > SHORT_QUEUE and name in queues:
            del queues[name]
            estimate = await self._quotas.estimate(self.tenant)
            if estimate.length >= limits[name]:
                raise self._refusal(f"Tenant {self.tenant}", name, limits[name], estimate.at + RECOUNT)
        now = store.clock.now()
        limited = ticket.rates | {name: _queue_key(backlog) for name, backlog in queues.items()}
        charges = {
            name: Charge(f"{name}\n{whom}", 1, now + MINUTE, limits[name], queues.get(name))
            for name, whom in limited.items()
            if name in limits
        }
        # The receipt fits only once, so a resend after a lost reply takes nothing more.
        sent = [Charge(new_id("receipt\n"), 1, now + MINUTE, limit=1), *charges.values()]
        excess = await store.meter.add(self.tenant, sent, now) if charges else None
        if excess and excess.index > 0:  # 0 is the receipt
            name = list(charges)[excess.index - 1]
            until = now + RECOUNT if name in queues else excess.expires
            raise self._refusal(self._who(name, ticket), name, limits[name], until)
        if estimate:
            estimate.length += 1
        return list(charges.values())

    async def _give_back(self, taken: list[Charge]) -> None:
        """Undo charges, with one try. A resend could give back too much, and charges soon expire."""
        if taken:
            back = [replace(each, amount=-1, limit=math.inf, backlog=None) for each in taken]
            with suppress(Unavailable):
                await self._store.backend.meter.add(self.tenant, back, self._store.clock.now())

    def _who(self, name: str, ticket: _Ticket) -> str:
        """The subject of a refusal's sentence: whoever has reached the limit `name`."""
        if name == "caller_per_minute":
            return f"Caller {ticket.rates[name]}"
        if name == "transport_per_minute" and self.transport:
            return f"Transport {self.transport}"
        queue = ticket.queues.get(name, Backlog())
        if queue.thread:
            return f"Thread {queue.thread} of {queue.agent}"
        return f"Run {queue.run_id}" if queue.run_id else f"Tenant {self.tenant}"

    def _refusal(self, who: str, name: str, limit: float, until: float) -> Refused:
        wait = max(until - self._store.clock.now(), 0)
        return Refused(
            f"{who} has reached the limit {name} = {limit:.12g}, so nothing was stored. "
            f"Try again in {math.ceil(wait):,} s, or raise it in the setting limits.",
            name,
            wait,
        )


async def forget_rate(store: Store, tenant: str, caller_id: str) -> None:
    """Delete the rate counter whose key holds this caller's id, by taking it below zero."""
    now = store.clock.now()
    emptying = Charge(f"caller_per_minute\n{caller_id}", -sys.maxsize, now)
    await store.meter.add(tenant, [emptying], now)


def _unread(run_id: str) -> dict[str, Backlog]:
    return {"unread_per_run": Backlog(run_id=run_id, prefixes=(SIGNAL, STEER))}


def _queue_key(backlog: Backlog) -> str:
    return "\n".join(filter(None, (backlog.agent, backlog.thread, backlog.run_id)))
