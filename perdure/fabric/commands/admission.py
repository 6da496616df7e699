"""Whether a client's start, signal or publication is let in.

Each takes its share of the rates and a place in its queues in one step. The place is given up once
the work is stored, and so counts for itself. The share is given back if nothing was stored.
"""

import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from perdure.fabric.commands import control, starting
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

SHORT = 1000
"""A tenant's queue with a limit up to this is counted at each start."""


@dataclass
class _Ticket:
    """The names of the limits that a request meets, each with whom it limits."""

    rates: dict[str, str]
    queues: dict[str, Backlog]
    spends: bool = True
    stored: bool = True


class Admission:
    """Admission for one tenant's callers on one transport. Without a transport, they are in process."""

    def __init__(self, quotas: Quotas, tenant: str, access: Access) -> None:
        self._quotas, self._store = quotas, quotas.store
        self.tenant, self.access, self.transport = tenant, access, access.transport
        self._limits, self._spending = (
            quotas.limits.traffic(tenant, access.transport),
            quotas.spending(tenant),
        )

    async def start(self, asked: Start) -> Started:
        store, tenant = self._store, self.tenant
        if not (self._limits or self._spending.caps):
            return await starting.start(store, tenant, asked)
        ticket = _Ticket(self._rates(asked.data["caller"]), await self._queues(asked))
        async with self._entering(ticket, lambda: self._repeats(asked)):
            started = await starting.start(store, tenant, asked)
            ticket.stored = started.new or started.id != asked.id
            return started

    async def signal(self, run_id: str, name: str, value: object, id: str | None) -> None:
        store, tenant = self._store, self.tenant
        if not self._limits or (run := await store.run(tenant, run_id)).status.ended:
            return await control.signal(store, tenant, run_id, name, value, id)

        async def repeats() -> bool:
            if id is None:
                return False
            message = f"{run_id}/{SIGNAL}" + checked_name(id, "The signal's id")
            return bool(await store.inbox.recipient(run.address, message))

        # A signal may be what lets a run end, so a spent cap does not keep it out.
        async with self._entering(_Ticket(self._rates(None), _unread(run_id), spends=False), repeats):
            return await control.signal(store, tenant, run_id, name, value, id)

    async def publish(self, caller: Caller, publish: Callable[[], Awaitable[int]]) -> int:
        async with self._entering(_Ticket(self._rates(caller), {"runs_per_tenant": Backlog()})):
            return await publish()

    async def count(self, caller: Caller) -> None:
        """Take a share of the rates for other work, such as a fork."""
        await self._take(_Ticket(self._rates(caller), {}, spends=False))

    def _rates(self, caller: Caller | None) -> dict[str, str]:
        callers = {"caller_per_minute": caller.id} if caller else {}
        return {**callers, "transport_per_minute": self.transport or "", "tenant_per_minute": ""}

    async def _queues(self, asked: Start) -> dict[str, Backlog]:
        queues = {"runs_per_tenant": Backlog()}
        if asked.thread is not None and asked.busy is Busy.STEER and self._limits:
            runs = await control.unfinished(self._store, AgentId(self.tenant, asked.agent, asked.thread))
            return next((_unread(run.id) for run in runs if run.admitted), queues)
        if asked.thread is not None and asked.busy is Busy.QUEUE:  # the others leave no queue behind
            queues["runs_per_thread"] = Backlog(asked.agent, asked.thread)
        return queues

    async def _repeats(self, asked: Start) -> bool:
        store = self._store
        if await store.runs.get(self.tenant, asked.id):
            return True
        if asked.busy is not Busy.STEER or asked.thread is None:
            return False
        thread = AgentId(self.tenant, asked.agent, asked.thread)
        return bool(await store.inbox.recipient(thread, f"{STEER}/{asked.id}"))

    @asynccontextmanager
    async def _entering(
        self, ticket: _Ticket, repeats: Callable[[], Awaitable[bool]] | None = None
    ) -> AsyncIterator[None]:
        taken: list[Charge] = []
        try:
            if not (repeats and await repeats()):
                taken = await self._take(ticket)
        except Refused:
            if not (repeats and await repeats()):  # its twin may have just taken the last place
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
        store, limits = self._store, self._limits
        if ticket.spends and (spent := await self._spending.spent()):
            raise self._refusal(f"Tenant {self.tenant}", spent.name, spent.cap, spent.until)
        queues, estimate = dict(ticket.queues), None
        if limits.get(name := "runs_per_tenant", 0) > SHORT and name in queues:
            del queues[name]
            estimate = await self._quotas.estimate(self.tenant)
            if estimate.length >= limits[name]:
                raise self._refusal(f"Tenant {self.tenant}", name, limits[name], estimate.at + RECOUNT)
        now = store.clock.now()
        charges = {
            name: Charge(f"{name}\n{whom}", 1, now + MINUTE, limits[name], queues.get(name))
            for name, whom in [*ticket.rates.items(), *((name, _owner(of)) for name, of in queues.items())]
            if name in limits
        }
        # The receipt fits only once, so a resend after a lost reply takes nothing more.
        sent = [Charge(new_id("receipt\n"), 1, now + MINUTE, limit=1), *charges.values()]
        excess = await store.meter.add(self.tenant, sent, now) if charges else None
        if excess and excess.index:
            name = list(charges)[excess.index - 1]
            until = now + RECOUNT if name in queues else excess.expires
            raise self._refusal(self._who(name, ticket), name, limits[name], until)
        if estimate:
            estimate.length += 1
        return list(charges.values())

    async def _give_back(self, taken: list[Charge]) -> None:
        """It is tried once: a resend could give back too much, and what stays taken soon expires."""
        if taken:
            back = [replace(each, amount=-1, limit=math.inf, backlog=None) for each in taken]
            with suppress(Unavailable):
                await self._store.backend.meter.add(self.tenant, back, self._store.clock.now())

    def _who(self, name: str, ticket: _Ticket) -> str:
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
    """Delete the counter whose key holds this caller's id. One that falls below zero is deleted."""
    now = store.clock.now()
    emptying = Charge(f"caller_per_minute\n{caller_id}", -sys.maxsize, now)
    await store.meter.add(tenant, [emptying], now)


def _unread(run_id: str) -> dict[str, Backlog]:
    return {"unread_per_run": Backlog(run_id=run_id, prefixes=(SIGNAL, STEER))}


def _owner(backlog: Backlog) -> str:
    return "\n".join(filter(None, (backlog.agent, backlog.thread, backlog.run_id)))
