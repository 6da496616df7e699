"""What one caller can reach."""

from collections.abc import Collection
from typing import NamedTuple

from perdure.fabric.commands.entitlement import is_addressee
from perdure.fabric.commands.ownership import check_is_no_childs, prefix_of
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import NotAllowed, RunNotFound
from perdure.kernel.core.identity import Trust
from perdure.kernel.runtime.records import RunRecord
from perdure.serving.gateway.aliases import Aliases
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.tokens import Identity
from perdure.serving.tenants import DEFAULT_TENANT


class Offer(NamedTuple):
    """The agents that others than the default tenant's owner may start, and the signals of users."""

    agents: Collection[str]
    signals: Collection[str]


class Space:
    """An owner's is the whole tenant. Anybody else's is the threads with their prefix."""

    def __init__(self, rt: Runtime, identity: Identity, offer: Offer, aliases: Aliases) -> None:
        self.rt, self.internals = rt, RuntimeInternals(rt)
        self.identity, self.tenant, self.caller = identity, identity.tenant, identity.caller
        self.is_owner, self.prefix = self.caller.trust is Trust.OWNER, prefix_of(self.caller)
        self.sees_workers = self.is_owner and self.tenant == DEFAULT_TENANT
        """Workers serve every tenant, and their ids name hosts."""
        self._offer, self.aliases = offer, aliases

    def shown(self, stored: str) -> str:
        return stored.removeprefix(self.prefix)

    def thread(self, name: str) -> str:
        """Its stored name."""
        if not self.is_owner:
            check_is_no_childs(name)
        return self.prefix + name

    async def find(self, id: str) -> RunRecord | None:
        """Ids that the runtime made, such as children's, have no prefix."""
        for stored in dict.fromkeys([self.prefix + id, id]):
            if (run := await self.internals.run(stored)) and run.thread.startswith(self.prefix):
                return run
        return None

    async def run(self, id: str) -> RunRecord:
        if run := await self.find(id):
            return run
        advice = "Check the id, and whose token this is."
        if self.is_owner and not id.startswith("@"):
            advice += f" A run that a user started is stored as @CALLER~{id}."
        raise RunNotFound(f"You have no run {id}. {advice}")

    async def run_to_read(self, id: str) -> RunRecord:
        """For `views.event`, which needs the aliases."""
        run = await self.run(id)
        if not self.is_owner:
            await self.aliases.load()
        return run

    async def run_to_change(self, id: str) -> RunRecord:
        run = await self.run(id)
        if len(run.lineage) > 1:
            self.require_owner("act on a child run")
        return run

    def reads(self, run: RunRecord) -> bool:
        """Whether the caller sees what goes into the run and what comes out."""
        return self.is_owner or len(run.lineage) == 1

    def settles(self, addressee: str | None) -> bool:
        return is_addressee(self.caller, addressee)

    async def agents(self) -> list[str]:
        """Those that the caller may start. The default tenant's owner runs the service, and has them all."""
        own = self.internals.agents
        if self.sees_workers and own:
            return list(own)
        if self.sees_workers:
            live = [name for worker in await self.internals.workers() for name in worker.agents]
            return sorted({*live, *self._offer.agents})
        if not own:  # so the worker checks the caller's trust
            return sorted(self._offer.agents)
        return [
            name
            for name, agent in own.items()
            if name in self._offer.agents and self.caller.trust.reaches(agent.profile.trust)
        ]

    async def check_agent(self, name: str) -> None:
        if self.sees_workers and not self.internals.agents:  # its worker may start later
            return
        if name not in (offered := await self.agents()):
            known = ", ".join(sorted(offered)) or "none"
            raise NotFound(f"There is no agent {name} for you. The agents are: {known}.")

    def check_signal(self, name: str) -> None:
        if name not in self._offer.signals:
            self.require_owner(
                f"send the signal {name}. To let users send it, list it with --signal or Gateway(signals=)"
            )

    def require_owner(self, to: str) -> None:
        if not self.is_owner:
            raise NotAllowed(f"Only an owner may {to}.")
