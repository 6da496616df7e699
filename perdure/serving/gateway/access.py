"""What one caller can reach. Every method of the gateway finds its runs and threads through here.

An owner reaches the whole tenant. Anybody else has a prefix, `@CALLER~`, on the stored names of their threads
and runs. It is added to what they send and removed from what they are shown. So two users can choose the same
id, and another's run looks exactly like one that does not exist.
"""

from collections.abc import Collection
from typing import NamedTuple

from perdure.fabric.internals import RuntimeInternals, check_is_no_childs, is_addressee, prefix_of
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import NotAllowed, RunNotFound
from perdure.kernel.core.identity import DEFAULT_TENANT, Trust
from perdure.kernel.runtime.records import RunRecord
from perdure.serving.gateway.aliases import Aliases
from perdure.serving.gateway.errors import NotFound
from perdure.serving.gateway.tokens import Identity


class Allowlist(NamedTuple):
    """The agents that callers may start, and the signals that users may send.

    The operator may start any agent, and an owner may send any signal.
    """

    agents: Collection[str]
    signals: Collection[str]


class CallerScope:
    """One caller's view of a tenant's runtime, with the checks of what they may do."""

    def __init__(self, rt: Runtime, identity: Identity, allowlist: Allowlist, aliases: Aliases) -> None:
        self.rt = rt
        self.internals = RuntimeInternals(rt)
        self.identity = identity
        self.tenant = identity.tenant
        self.caller = identity.caller
        self.is_owner = self.caller.trust is Trust.OWNER
        self.prefix = prefix_of(self.caller)
        self.is_operator = self.is_owner and self.tenant == DEFAULT_TENANT
        """Whether this is the default tenant's owner, who runs the service.

        Only they see the other tenants, and workers, which serve every tenant and whose ids name hosts.
        """
        self._allowlist = allowlist
        self.aliases = aliases

    def shown(self, stored: str) -> str:
        """A stored id or thread name as the caller knows it."""
        return stored.removeprefix(self.prefix)

    def thread(self, name: str) -> str:
        """The stored name of the caller's thread."""
        if not self.is_owner:
            check_is_no_childs(name)
        return self.prefix + name

    async def find(self, id: str) -> RunRecord | None:
        """The caller's run with this id, if there is one.

        The id is also tried as it is, because those that the runtime made, such as children's, have no
        prefix.
        """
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
        """As `run`, for reading its events: this also loads the aliases that `views.event` needs."""
        run = await self.run(id)
        if not self.is_owner:
            await self.aliases.load()
        return run

    async def run_to_change(self, id: str) -> RunRecord:
        """As `run`, for a cancel, resume or signal.

        A child is its parent's to steer, so that needs an owner.
        """
        run = await self.run(id)
        if len(run.lineage) > 1:
            self.require_owner("act on a child run")
        return run

    def can_read(self, run: RunRecord) -> bool:
        """Whether the caller sees what goes into the run and what comes out."""
        return self.is_owner or len(run.lineage) == 1

    def can_settle(self, addressee: str | None) -> bool:
        return is_addressee(self.caller, addressee)

    async def agents(self) -> list[str]:
        """The names of the agents that the caller may start. The operator may start them all."""
        own = self.internals.agents
        if self.is_operator and own:
            return list(own)
        if self.is_operator:
            live = [name for worker in await self.internals.workers() for name in worker.agents]
            return sorted({*live, *self._allowlist.agents})
        return self.offered()

    def offered(self) -> list[str]:
        """The names of the agents on offer to the caller, which leaves out those that others call."""
        own = self.internals.agents
        if not own:  # so the worker checks the caller's trust
            return sorted(self._allowlist.agents)
        return [
            name
            for name, agent in own.items()
            if name in self._allowlist.agents and self.caller.trust.reaches(agent.profile.trust)
        ]

    async def check_agent(self, name: str) -> None:
        if self.is_operator and not self.internals.agents:  # its worker may start later
            return
        if name not in (offered := await self.agents()):
            known = ", ".join(sorted(offered)) or "none"
            raise NotFound(f"There is no agent {name} for you. The agents are: {known}.")

    def can_send(self, signal: str) -> bool:
        return self.is_owner or signal in self._allowlist.signals

    def check_signal(self, name: str) -> None:
        if not self.can_send(name):
            self.require_owner(
                f"send the signal {name}. To let users send it, list it with --signal or Gateway(signals=)"
            )

    def require_owner(self, to: str) -> None:
        if not self.is_owner:
            raise NotAllowed(f"Only an owner may {to}.")
