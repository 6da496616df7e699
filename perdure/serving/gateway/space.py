"""What one caller can reach."""

import hashlib
from collections.abc import Collection
from urllib.parse import quote

from perdure.fabric.backstage import Backstage
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import InvalidInput, NotAllowed, RunNotFound
from perdure.kernel.core.identity import Caller, Trust
from perdure.kernel.runtime.records import BENEATH, RunRecord
from perdure.serving.gateway.aliases import Aliases
from perdure.serving.gateway.tokens import Identity

LONGEST_LABEL = 64


def prefix_of(caller: Caller) -> str:
    """How the stored names of a caller's threads and runs begin. No prefix begins with another."""
    if caller.trust is Trust.OWNER:
        return ""
    label = quote(caller.id, safe=":@+").replace("~", "%7E")
    if len(label) > LONGEST_LABEL:
        label = "=" + hashlib.sha256(caller.id.encode()).hexdigest()[:40]
    return f"@{label}~"


class Space:
    """An owner's is the whole tenant. Anybody else's is the threads with their prefix."""

    def __init__(
        self, rt: Runtime, identity: Identity, offered: Collection[str] | None, aliases: Aliases
    ) -> None:
        self.rt, self.backstage = rt, Backstage(rt)
        self.tenant, self.caller = identity.tenant, identity.caller
        self.is_owner, self.prefix = self.caller.trust is Trust.OWNER, prefix_of(self.caller)
        self._offered, self.aliases = offered, aliases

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
        raise RunNotFound(f"You have no run {id}. Check the id, and whose token this is.")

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
        return self.is_owner or addressee == self.caller.id

    def offers(self, name: str) -> bool:
        agent = self.backstage.agents.get(name)
        trusted = agent is None or self.caller.trust.reaches(agent.profile.trust)
        return self.is_owner or (trusted and (self._offered is None or name in self._offered))

    def require_owner(self, to: str) -> None:
        if not self.is_owner:
            raise NotAllowed(f"Only an owner may {to}.")
