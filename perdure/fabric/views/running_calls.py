"""The tool calls that are running at a reader's place in one run, so that progress shows only for those.

A report is a hint, and can come after its call's result. It names its attempt by the number of its
`tool.started`.
"""

from perdure.fabric.log.events import Report
from perdure.fabric.storage.store import Data
from perdure.kernel.messaging.events import Event
from perdure.kernel.messaging.events import EventKind as Kind

_ENDS_AN_ATTEMPT = frozenset({Kind.TOOL_COMPLETED, Kind.TOOL_FAILED, Kind.TOOL_RETRYING})


class RunningCalls:
    def __init__(self, known_after: int) -> None:
        self.known_after = known_after
        """The number of the last event that this has not been told of. A cursor says nothing of calls."""
        self._names: dict[int, Data] = {}
        """The `key`, `tool` and `attempt` of each running attempt, by its number."""
        self._numbers: dict[str, int] = {}
        self._shown: dict[str, Report] = {}
        """The report that the reader has last had, by the call's key."""

    def after(self, event: Event) -> None:
        """Move past this event."""
        if event.kind is Kind.TOOL_STARTED:
            self._forget(event.data["key"])  # an attempt whose worker died has no ending
            self._names[event.seq] = _names_in(event)
            self._numbers[event.data["key"]] = event.seq
        elif event.kind in _ENDS_AN_ATTEMPT:
            self._forget(event.data["key"])

    def _forget(self, key: str) -> None:
        self._names.pop(self._numbers.pop(key, 0), None)
        self._shown.pop(key, None)

    def live(self, started: int, report: Report) -> Data | None:
        """The data of the `tool.progress`, unless the attempt is over or the reader has it."""
        names = self._names.get(started)
        return self._if_new(names, report) if names else None

    def last(self, ending: Event) -> Data | None:
        """The same for the report that is stored with a call's result."""
        return self._if_new(_names_in(ending), ending.data["progress"])

    def _if_new(self, names: Data, report: Report) -> Data | None:
        if self._shown.get(names["key"]) == report:
            return None
        self._shown[names["key"]] = report
        return {**names, **report}


def _names_in(event: Event) -> Data:
    return {"key": event.data["key"], "tool": event.data["tool"], "attempt": event.data.get("attempt", 1)}
