"""What runs can be searched by, and whether one run fits."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict

from perdure.fabric.commands.starting import AgentRef, agent_name
from perdure.fabric.log.codes import TROUBLED
from perdure.fabric.storage.store import Store
from perdure.fabric.storage.tags import MAX_TAGS, tags_of
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import Caller
from perdure.kernel.core.options import Duration, checked_name, choice, seconds
from perdure.kernel.runtime.records import RunRecord, Status

_MICROSECOND = 1e-6


class RunFilters(TypedDict, total=False):
    """The filters as a client gives them. None is the same as leaving one out."""

    status: Status | str | None
    agent: AgentRef | None
    thread: str | None
    metadata: Mapping[str, Any] | None
    caller: Caller | str | None
    code: str | None
    since: datetime | Duration | None
    until: datetime | Duration | None
    parent: str | None
    roots: bool


@dataclass(frozen=True)
class Wanted:
    """Checked filters. The first four are those of `Supervisor.find`."""

    statuses: Set[Status] | None = None
    agent: str | None = None
    thread: str | None = None
    prefix: str | None = None
    tags: tuple[str, ...] = ()
    caller: str | None = None
    code: str | None = None
    since: float = -math.inf
    until: float = math.inf
    parent: str | None = None
    roots: bool = False

    @property
    def is_about_trouble(self) -> bool:
        """If so, the times say when a run failed or blocked. An outage hits week-old runs too."""
        return self.code is not None or (self.statuses is not None and self.statuses <= TROUBLED)

    @property
    def earliest_start(self) -> float:
        """How far back the indexes, which go by a run's start, must be read."""
        return -math.inf if self.is_about_trouble else self.since

    def fits(self, run: RunRecord) -> bool:
        """Whether the run passes all but `tags`, which are not on its row."""
        parent = run.lineage[-2] if len(run.lineage) > 1 else None
        return (
            (self.statuses is None or run.status in self.statuses)
            and self.agent in (None, run.agent)
            and self.thread in (None, run.thread)
            and (self.prefix is None or (parent is None and run.thread.startswith(self.prefix)))
            and self.caller in (None, run.caller)
            and self.code in (None, run.code)
            and self.since <= (run.updated_at if self.is_about_trouble else run.created_at) < self.until
            and self.parent in (None, parent)
            and not (self.roots and parent)
        )


def checked(store: Store, filters: RunFilters) -> Wanted:
    """Raises `InvalidInput`. A filter that was passed over would have a cancel take more than was meant."""
    if unknown := [name for name in filters if name not in RunFilters.__annotations__]:
        known = ", ".join(RunFilters.__annotations__)
        raise InvalidInput(f"There is no filter {unknown[0]}. The filters are: {known}.")
    status = filters.get("status")
    agent = filters.get("agent")
    caller = filters.get("caller")
    now = store.clock.now()
    wanted = Wanted(
        statuses=None if status is None else {choice(Status, status, "status")},
        agent=None if agent is None else agent_name(agent),
        thread=_name(filters.get("thread"), "thread"),
        tags=_tags(store, filters.get("metadata")),
        caller=_name(caller.id if isinstance(caller, Caller) else caller, "caller"),
        code=_name(filters.get("code"), "code"),
        since=_time(filters.get("since"), "since", now, -math.inf),
        until=_time(filters.get("until"), "until", now, math.inf),
        parent=_name(filters.get("parent"), "parent"),
        roots=bool(filters.get("roots")),
    )
    if wanted.since > wanted.until:
        raise InvalidInput("since is later than until, so no run could match. Swap them.")
    if wanted.roots and wanted.parent:
        raise InvalidInput("A root has no parent, so no run could match. Give roots or parent.")
    return wanted


def _name(name: str | None, what: str) -> str | None:
    return None if name is None else checked_name(name, what)


def _tags(store: Store, metadata: Mapping[str, Any] | None) -> tuple[str, ...]:
    if metadata is None:
        return ()
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f"metadata is a {type(metadata).__name__}. Give a dict of names and values.")
    if len(metadata) > MAX_TAGS:
        raise InvalidInput(f"metadata has {len(metadata)} entries. Search by at most {MAX_TAGS}.")
    return tags_of(metadata, store.codec)


def _time(when: datetime | Duration | None, what: str, now: float, default: float) -> float:
    if when is None:
        return default
    if not isinstance(when, datetime):
        return now - seconds(when, what)
    if when.utcoffset() is None:
        raise InvalidInput(f"{what} has no time zone. Give it one, or give a duration.")
    # A `RunState` has its times rounded, and one that was rounded up must not lie after its own run.
    return when.timestamp() - _MICROSECOND
