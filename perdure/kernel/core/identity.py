"""Who is asking, and on whose behalf a run goes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol, cast

from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.host import Host
from perdure.kernel.core.options import checked_name, choice

DEFAULT_TENANT = "default"
"""The tenant that is meant where none is named."""


class Trust(StrEnum):
    """How far a caller is trusted: public, user or owner. Each may do all that the one before may."""

    PUBLIC = "public"
    USER = "user"
    OWNER = "owner"

    def reaches(self, needed: "Trust") -> bool:
        """Whether this trust is at least `needed`."""
        return self is needed or self == "owner" or needed == "public"


ROLE = "role:"
"""A request addressed to this and a name is for any caller who has that role."""


def checked_addressee(to: str, what: str) -> str:
    """A request's `to`. One that nobody could match would leave the request waiting, unseen."""
    if checked_name(to, what).startswith(ROLE):
        _check_role(to.removeprefix(ROLE), f"{what} is {to!r}", f'"{ROLE}manager"')
    return to


def _check_role(role: str, given: str, example: str) -> None:
    if not role.strip():
        raise InvalidInput(f"{given}, which names no role. Give one, as in {example}.")
    if role != role.strip():
        raise InvalidInput(f"{given}, with a space round the role's name. Remove it, as in {example}.")
    if role.startswith(ROLE):
        raise InvalidInput(f"{given}, with a {ROLE!r} too many. Write it as in {example}.")


@dataclass(frozen=True, slots=True, init=False)
class Caller:
    """The person or service on whose behalf a run goes, or who settles a request.

    Raises `InvalidInput` for an id or a role that no request could be addressed to.

    Args:
        id: Your own id for them. Perdure takes your word for it.
        trust: "public", "user" or "owner". It decides which tools and agents they may use.
        roles: Bare names, such as "manager". They may settle requests that are addressed to "role:manager".
    """

    id: str
    trust: Trust
    roles: tuple[str, ...]

    def __init__(self, id: str, trust: Trust | str = Trust.USER, roles: Iterable[str] = ()) -> None:
        if checked_name(id, "The caller's id").startswith(ROLE):
            raise InvalidInput(f"A caller's id cannot begin with {ROLE!r}. Give the role in roles=[...].")
        if isinstance(roles, str):
            raise InvalidInput(f"roles= is {roles!r}. Put it in a list.")
        roles = {checked_name(each, "A role") for each in roles}
        for each in roles:
            _check_role(each, f"A role is {each!r}", 'roles=["manager"]')
        object.__setattr__(self, "id", id)
        object.__setattr__(self, "trust", choice(Trust, trust, "trust"))
        object.__setattr__(self, "roles", tuple(sorted(roles)))

    @property
    def addresses(self) -> tuple[str, ...]:
        """The values of a request's `to` that mean this caller."""
        return self.id, *(ROLE + role for role in self.roles)


def stored_caller(data: Mapping[str, Any]) -> Caller:
    """A caller from its stored fields. Format 1 took any text as a role, so the roles are kept unchecked."""
    caller = Caller(data["id"], data["trust"])
    object.__setattr__(caller, "roles", tuple(data["roles"]))
    return caller


OWNER = Caller("owner", Trust.OWNER)
"""In process, no caller means the owner."""


@dataclass(frozen=True, slots=True, order=True)
class AgentId:
    """The address of a thread: one conversation, `key`, with the agent `name`."""

    tenant: str
    name: str
    key: str


@dataclass(frozen=True, slots=True)
class TopicId:
    """The address of a topic. Topics of the same name in two tenants are separate."""

    tenant: str
    name: str


@dataclass(frozen=True)
class RunMeta:
    """Who and what a run is for. Policies, augments and tools are given this."""

    run_id: str
    tenant: str
    thread: str
    caller: Caller
    metadata: Mapping[str, Any]
    agent: str = field(default="", kw_only=True)
    """The agent that the run's thread belongs to."""
    in_group: bool = field(default=False, kw_only=True)
    """Whether others than the caller read the answers, as in a group chat."""
    host: Host = field(default=cast(Host, None), kw_only=True, repr=False, compare=False)

    @property
    def address(self) -> AgentId:
        """The address of the run's thread."""
        return AgentId(self.tenant, self.agent, self.thread)


class CancellationToken(Protocol):
    """Tells a tool that its result is no longer wanted. It can be read from any thread."""

    @property
    def cancelled(self) -> bool:
        """Whether the tool should stop. Check it between the pieces of a long job."""

    async def wait(self) -> None:
        """Return once `cancelled` is true."""
