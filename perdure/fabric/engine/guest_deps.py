"""Keeps a guest from going on without the state that its tools have left in the deps.

Other frameworks teach tools to keep state there, and a replay does not run a tool. The state cannot be stored
and put back, as deps hold credentials and may be shared with other tenants' runs. So the log notes only that
a field has changed, and a replay that does not find the field as it was left has diverged.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypedDict

from perdure.fabric.engine.deps_digests import digest, field_digests, identity
from perdure.fabric.engine.replay import Diverged
from perdure.fabric.log.events import VALUE_RECORDED
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.store import logger

_MARK = "deps:"
_WAY_OUT = (
    "have the function in connect(deps=) load that state, or, if later steps do not need it, "
    "begin the field's name with an underscore or give durable() strict=False."
)

_CHANGED_AND_SHARED: dict[int, Any] = {}
"""Holds these deps, so that no later ones can get their `identity`."""


class _Change(TypedDict):
    """The recorded value. `field` is the digest of its name, since a dict's key may be somebody's data."""

    by: str
    field: str
    digest: str | None
    shared_deps: str | None


class GuestDeps:
    """`is_shared` says that all runs of this worker get this one object."""

    def __init__(self, log: RunLog, deps: Any, is_shared: bool) -> None:
        self._log = log
        self._deps = deps
        self._shared_deps = identity(deps) if is_shared else None
        changes = (each for mark, each in log.progress.recorded_values.items() if mark.startswith(_MARK))
        self._last_changes: dict[str, _Change] = {each["field"]: each for each in changes}
        self._before_replay = self._by_stored_name() if self._last_changes else {}

    @contextmanager
    def watched(self, work: str) -> Iterator[list[str]]:
        """Record the changes that are made meanwhile. The list has the fields' names afterwards."""
        before = field_digests(self._deps)
        changed: list[str] = []
        try:
            yield changed
        finally:
            after = field_digests(self._deps)
            changed += [name for name in before | after if before.get(name) != after.get(name)]
            for name in changed:
                self._record(work, name, after.get(name))

    def _record(self, work: str, name: str, left: str | None) -> None:
        if not self._log.held:
            return
        if self._shared_deps:
            _CHANGED_AND_SHARED[id(self._deps)] = self._deps
        change = _Change(by=work, field=digest(name), digest=left, shared_deps=self._shared_deps)
        mark = f"{_MARK}{len(self._log.progress.recorded_values)}"
        self._log.record(VALUE_RECORDED({"mark": mark, "value": change}))
        _warn_once(self._log.run.agent, work)

    def check_replay(self) -> None:
        """Call this once the replay has caught up. Raises `Diverged`."""
        if not self._last_changes:
            return
        now = self._by_stored_name()
        for field, change in self._last_changes.items():
            if not self._is_kept(change, now.get(field)):
                raise Diverged(
                    f"{change['by']} changed {self._described(field)} in memory, and that change is lost",
                    _WAY_OUT,
                )

    def _is_kept(self, change: _Change, found: str | None) -> bool:
        field = change["field"]
        if found == change["digest"]:
            return True
        # Other runs may change shared deps at any time. But a hook that the replay has run again may not.
        is_same_object = self._shared_deps is not None and self._shared_deps == change["shared_deps"]
        return is_same_object and found == self._before_replay.get(field)

    def _by_stored_name(self) -> dict[str, str]:
        return {digest(name): each for name, each in field_digests(self._deps).items()}

    def _described(self, field: str) -> str:
        name = next((each for each in field_digests(self._deps) if digest(each) == field), None)
        return f"the field {name} of the deps" if name else "the deps"


@lru_cache(maxsize=1000)
def _warn_once(agent: str, work: str) -> None:
    """Most runs are never replayed in development, so this is all that would show the fault there."""
    logger.warning(
        "The deps (or context) of agent %s changed during %s. A run that loses such a change in a restart "
        "or a wait is blocked. Return what later steps need, or keep it in your database.",
        agent,
        work,
    )
