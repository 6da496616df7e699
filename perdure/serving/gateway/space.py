"""What one caller can reach."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote

from perdure.fabric.backstage import Backstage
from perdure.fabric.dispatch.entitlement import is_addressee
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput, NotAllowed, RunNotFound
from perdure.kernel.core.identity import Caller, Trust
from perdure.kernel.runtime.records import BENEATH, RunRecord
from perdure.serving.gateway.aliases import Aliases
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.tokens import Identity
from perdure.serving.tenants import DEFAULT_TENANT

LONGEST_LABEL = 64


def prefix_of(caller: Caller) -> str:
    """How the stored names of a caller's threads and runs begin. No prefix begins with another."""
    if caller.trust is Trust.OWNER:
        return ""
    label = quote(caller.id, safe=":@+").replace("~", "%7E")
    if len(label) > LONGEST_LABEL:
        label = "=" + hashlib.sha256(caller.id.encode()).hexdigest()[:40]
    return f"@{label}~"


class Offer(NamedTuple):
    """What the application opens to callers who are no owners. Without `agents`, trust alone decides."""

    agents: Collection[str] | None
    signals: Collection[str]

    def has_agent(self, name: str) -> bool:
        return self.agents is None or name in self.agents


class Space:
    """An owner's is the whole tenant. Anybody else's is the threads with their prefix."""

    def __init__(self, rt: Runtime, identity: Identity, offer: Offer, aliases: Aliases) -> None:
        self.rt, self.backstage = rt, Backstage(rt)
        self.identity, self.tenant, self.caller = identity, identity.tenant, identity.caller
        self.is_owner, self.prefix = self.caller.trust is Trust.OWNER, prefix_of(self.caller)
        self.sees_workers = self.is_owner and self.tenant == DEFAULT_TENANT
        """Workers serve every tenant, and their ids name hosts."""
        self._offer, self.aliases = offer, aliases

    def shown(self, stored: str) -> str:
        return stored.removeprefix(self.prefix)

    def thread(self, name: str) -> str:
        """Its stored name. A child's thread holds the arguments and the result of a call."""
        if not self.is_owner and BENEATH in name:
            raise InvalidInput(
                f"A thread's name cannot hold {BENEATH!r}, which marks a child's. Leave it out."
            )
        return self.prefix + name

    async def find(self, id: str) -> RunRecord | None:
        """Ids that the runtime made, such as children's, have no prefix."""
        for stored in dict.fromkeys([self.prefix + id, id]):
            if (run := await self.backstage.run(stored)) and run.thread.startswith(self.prefix):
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
        """Those that the caller is offered. A gateway that has none goes by those of the live workers."""
        if own := self.backstage.agents:
            return [
                name
                for name, agent in own.items()
                if self.is_owner
                or (self.caller.trust.reaches(agent.profile.trust) and self._offer.has_agent(name))
            ]
        names = {name for worker in await self.backstage.workers() for name in worker.agents}
        return sorted(names if self.sees_workers else filter(self._offer.has_agent, names))

    async def check_agent(self, name: str) -> None:
        """A gateway that has no agents takes an owner's word, as the worker may start later."""
        if self.is_owner and not self.backstage.agents:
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
