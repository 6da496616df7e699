"""The instants that a cron line names in a time zone."""

from bisect import bisect
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from perdure.kernel.core.errors import InvalidInput

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Cron:
    """A checked cron line in one zone. Times are in seconds since the epoch."""

    def __init__(self, line: str, tz: str) -> None:
        try:
            self._zone = ZoneInfo(tz)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise InvalidInput(
                f"tz= is {tz!r}. Give the name of a time zone, such as 'Europe/Paris' or 'UTC'."
            ) from None
        try:
            self._line = _ALIASES.get(line.strip().lower(), line)
            CronSim(self._line, datetime(2000, 1, 1))
        except (CronSimError, ValueError, AttributeError) as error:
            why = f" ({error})" if isinstance(error, CronSimError) else ""
            raise InvalidInput(
                f"cron= is {line!r}, which is no cron line{why}. Give minute, hour, day, month and weekday, "
                "such as '30 9 * * MON-FRI'."
            ) from None

    def _after(self, start: float) -> Iterator[float]:
        while (moment := self.next(start)) is not None:
            yield moment
            start = moment

    def next(self, after: float) -> float | None:
        """The first matching time after `after`, or None if the line never matches again."""
        moments = CronSim(self._line, datetime.fromtimestamp(after, self._zone))
        if not moments.fixup_tz:  # its minute or hour begins with a star
            return self._next_by_wall_clock(int(after))
        # Started in an hour that the clocks repeat, cronsim can give a time in the first of the two.
        return next((each.timestamp() for each in moments if each.timestamp() > after), None)

    def _next_by_wall_clock(self, after: int) -> float | None:
        """When the clocks next show a matching time.

        cronsim steps over some where they change by half an hour, so it is given one offset at a time.
        """
        while True:
            offset = self._offset(after + 1)
            moment = next(CronSim(self._line, datetime.fromtimestamp(after, timezone(offset))), None)
            if moment is None:
                return None
            found = int(moment.timestamp())
            if self._offset(found) == offset:
                return found
            # The offset changes before then. Go on from the last second that has this one.
            after += bisect(range(after + 1, found), False, key=lambda each: self._offset(each) != offset)

    def _offset(self, at: int) -> timedelta:
        return datetime.fromtimestamp(at, self._zone).utcoffset() or timedelta()

    def latest(self, count: int, first: float, now: float) -> list[float]:
        """The last `count` instants from `first` to `now`.

        The search looks back over a growing span, so a schedule that was missed for years costs little.
        """
        span = 60  # a minute, the usual step of a cron line
        while True:
            start = max(first - 1, now - span)
            found = deque(takewhile(lambda each: each <= now, self._after(start)), count)
            if len(found) == count or start < first:
                return list(found)
            span *= 8  # which reaches a year in eight rounds
