"""What one view of the runtime lets its callers name. `ownership` says whose a name is."""

from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace

from perdure.fabric.commands import ownership
from perdure.fabric.commands.origin import Origin
from perdure.fabric.commands.ownership import PRIVACY, Privacy
from perdure.fabric.commands.starting import Start
from perdure.fabric.log.events import RunStarted
from perdure.fabric.log.first_event import start_of
from perdure.fabric.storage.store import Store
from perdure.kernel.core.errors import InvalidInput, NotAllowed, RunNotFound
from perdure.kernel.core.identity import DEFAULT_TENANT, OWNER, AgentId, Caller, Trust
from perdure.kernel.runtime.records import RunRecord


@dataclass(frozen=True)
class Access:
    """Who calls through one `Runtime`, and the checks that keep them to what is theirs.

    Without a transport the calls are the application's own, and reach everything.
    """

    transport: str | None = None
    caller: Caller | None = None
    """Set if this caller makes every call, even one that takes no caller."""
    privacy: Privacy = Privacy.PRIVATE
    origin: Origin = field(default_factory=Origin)
    is_visitor: bool = False
    """Whether the caller is the default tenant's owner, who has entered another tenant."""

    @property
    def user(self) -> Caller | None:
        """The caller who makes every call, unless that is an owner."""
        return self.caller if self.caller and self.restricts(self.caller) else None

    def is_operator(self, tenant: str) -> bool:
        """Whether calls come from whoever runs the service, and not from a tenant's owner over a network."""
        return self.transport is None or tenant == DEFAULT_TENANT or self.is_visitor

    def restricts(self, caller: Caller) -> bool:
        """Whether this caller is kept from other callers' ids, threads and schedules."""
        return self.transport is not None and caller.trust is not Trust.OWNER

    def identify(self, caller: Caller | None, option: str) -> Caller:
        """Who makes a call that named `caller` in its `option`. Only in process does None mean the owner."""
        if self.caller and caller not in (None, self.caller):
            raise NotAllowed(f"This runtime acts for {self.caller.id} alone. Leave {option}= out.")
        if caller is None and self.caller is None and self.transport:
            raise InvalidInput(
                f"A call through via({self.transport!r}) must say who makes it. Give {option}=Caller(...)."
            )
        return self.caller or (OWNER if caller is None else caller)

    def marked(self, asked: Start) -> Start:
        """The same start with its origin, and with the rule that its id and thread must pass."""
        origin = self.origin
        if self.privacy is Privacy.SHARED:
            origin = replace(origin, group=asked.thread or asked.id)
        data: RunStarted = {**asked.data, **origin.fields()}
        if self.restricts(data["caller"]):
            data[PRIVACY] = self.privacy
        return replace(asked, data=data)

    def require_owner(self, to: str) -> None:
        if self.user:
            raise NotAllowed(f"Only an owner may {to}, and this runtime acts for {self.user.id}.")

    async def check_thread(self, store: Store, thread: AgentId) -> None:
        if self.user:
            await ownership.check_thread(store, thread, self.user, self.privacy)

    def writing(self, store: Store, thread: AgentId) -> AbstractAsyncContextManager[None]:
        return ownership.writing(store, thread, self.user, self.privacy) if self.user else nullcontext()

    async def check_run(self, store: Store, run: RunRecord) -> None:
        """A user reaches the trees that they started, and those on their threads."""
        if not self.user:
            return
        root = await store.run(run.tenant, run.lineage[0])
        start = await start_of(store, root)
        if ownership.is_callers(start, self.user) and "topic" not in start:
            return
        try:
            await self.check_thread(store, root.address)
        except NotAllowed:
            raise RunNotFound(f"{self.user.id} has no run {run.id}. Check the id.") from None
