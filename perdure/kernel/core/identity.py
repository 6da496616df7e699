"""Who is asking, and on whose behalf a run goes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol, cast

from perdure.kernel.core.host import Host
from perdure.kernel.core.options import checked_name, choice


class Trust(StrEnum):
    PUBLIC = "public"
    USER = "user"
    OWNER = "owner"

    def reaches(self, needed: "Trust") -> bool:
        return self is needed or self == "owner" or needed == "public"


@dataclass(frozen=True, slots=True, init=False)
class Caller:
    id: str
    trust: Trust

    def __init__(self, id: str, trust: Trust | str = Trust.USER) -> None:
        object.__setattr__(self, "id", checked_name(id, "The caller's id"))
        object.__setattr__(self, "trust", choice(Trust, trust, "trust"))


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
    tenant: str
    name: str


@dataclass(frozen=True)
class RunMeta:
    run_id: str
    tenant: str
    thread: str
    caller: Caller
    metadata: Mapping[str, Any]
    agent: str = field(default="", kw_only=True)
    """The agent whose thread it is."""
    host: Host = field(default=cast(Host, None), kw_only=True, repr=False, compare=False)

    @property
    def address(self) -> AgentId:
        return AgentId(self.tenant, self.agent, self.thread)


class CancellationToken(Protocol):
    """Tells a tool that its result is no longer wanted. It can be read from any thread."""

    @property
    def cancelled(self) -> bool: ...

    async def wait(self) -> None:
        """Return once `cancelled` is true."""
