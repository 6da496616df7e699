"""Who calls a model next, and when, under `limits.models`. Nothing here does I/O.

A call's *cost* is the seconds of the limit that it takes: at 60 requests a minute, one second. Two rules
use that.

- **The pace** keeps the limit. A call is sent only when the cost of the one before has passed. Calls are
  spread evenly, because providers enforce a limit for the minute over much shorter times.
- **The queue** is fair, and tells a run when to come back, so that it can park and need not poll. This is
  start-time fair queueing. Each tenant's calls have places one behind the other, a cost apart. `served`
  moves along all those lines at once, more slowly the more tenants are waiting. A call is due when `served`
  has reached its place. So a tenant's first call is due at once, however many another has waiting.

Runs come back late, early or never. That can upset their order, but not the pace.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

HEADROOM = 0.95
"""The part of a limit that is used. Calls that leave evenly spaced arrive a little bunched."""

SHORT_WAIT = 0.5
"""Up to this many seconds, a call waits on its worker. Parking takes about as long, and is less exact."""

ABANDONED_AFTER = 5
"""If nobody has come for this many seconds of the limit, those in the queue have been cancelled."""

MAX_SKEW = 60
"""A queue that was last changed more seconds ahead than this was written by a wrong clock."""

FIRST_REPLY_TOKENS = 500
"""What a reply is taken to hold until one has been seen: about a page."""

LEARNING_RATE = 0.2
"""The weight of the latest call in `extra_tokens`, which so follows the last five or ten."""


class Go(NamedTuple):
    """Send the call in `delay` seconds. It has been charged `cost`."""

    delay: float
    cost: float


class Queued(NamedTuple):
    """Ask again in `delay` seconds, with `place`."""

    delay: float
    place: float


@dataclass
class ModelQueue:
    """The fields are stored as they are."""

    limits: Mapping[str, float] = field(default_factory=dict)
    at: float = 0
    """The time up to which `served` has moved."""
    served: float = 0
    ends: dict[str, float] = field(default_factory=dict)
    """For each tenant that is waiting, the place behind its last call."""
    free_at: float = 0
    """When the pace lets the next call go."""
    extra_tokens: float | None = None
    """By how much a call, with its reply, usually exceeds the estimate for its request."""

    def advance(self, now: float, limits: Mapping[str, float]) -> None:
        """Bring the queue up to date. Call this first."""
        if self.at > now + MAX_SKEW:
            self.at = now
            self.free_at = now
        if limits != self.limits or now > self.free_at + ABANDONED_AFTER:
            self.ends = {}
        self.limits = limits
        elapsed = max(now - self.at, 0)
        self.at += elapsed
        waiting = len(self.ends)
        for end in sorted(self.ends.values()):
            step = min(end - self.served, elapsed / waiting)
            self.served += step
            elapsed -= step * waiting
            waiting -= 1
        self.served += max(elapsed, 0)
        self.ends = {tenant: end for tenant, end in self.ends.items() if end > self.served}

    def ask(self, tenant: str, tokens: int, place: float | None) -> Go | Queued:
        """`tokens` is the estimate for the request, and `place` what the call was last given."""
        # Until a reply has been seen, places are too close and the pace too slow. Both mend themselves.
        cost = self._expected_cost(tokens, first_reply=0)
        pace_delay = max(self.free_at - self.at, 0)
        if place is None or place > self.ends.get(tenant, self.served):  # or the queue has been emptied
            place = self._join(tenant, cost)
        elif pace_delay > SHORT_WAIT and self.served > place + cost + SHORT_WAIT:
            # It has missed its turn, as all do while no worker is up. They must not all come back at once.
            place = self._join(tenant, cost)
        queue_delay = sum(max(min(end, place) - self.served, 0) for end in self.ends.values())
        if max(queue_delay, pace_delay) > SHORT_WAIT:
            return Queued(max(queue_delay, pace_delay), place)
        return Go(pace_delay, self.charge(tokens))

    def charge(self, tokens: int) -> float:
        """Count a call that is being sent, and give its cost."""
        cost = self._expected_cost(tokens, FIRST_REPLY_TOKENS)
        self.free_at = max(self.free_at, self.at) + cost
        return cost

    def correct(self, charged: float, estimate: int, used: int) -> None:
        """A call that was charged by its `estimate` has `used` that many tokens."""
        difference = self._cost(used) - charged
        self.free_at = (max(self.free_at, self.at) if difference > 0 else self.free_at) + difference
        extra = used - estimate
        usual = extra if self.extra_tokens is None else self.extra_tokens
        self.extra_tokens = usual + LEARNING_RATE * (extra - usual)

    def _join(self, tenant: str, cost: float) -> float:
        # No place may fall due before the pace is free, or two calls would come for one turn.
        waiting = len(self.ends) + (tenant not in self.ends)
        place = max(self.ends.get(tenant, self.served), self.served + (self.free_at - self.at) / waiting)
        self.ends[tenant] = place + cost
        return place

    def _expected_cost(self, tokens: int, first_reply: int) -> float:
        extra = first_reply if self.extra_tokens is None else self.extra_tokens
        # What was learned from long requests must not make a short one free.
        return self._cost(max(tokens + extra, tokens / 2))

    def _cost(self, tokens: float) -> float:
        amounts = {"requests_per_minute": 1, "tokens_per_minute": tokens}
        return max(amounts[name] / limit for name, limit in self.limits.items()) * 60 / HEADROOM
