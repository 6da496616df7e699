"""Whether a model call that has failed is tried again, and when. Nothing here does I/O.

With `Retry(attempts=)`, that number decides. Without, an outage is waited out for a time, and a failure that
waiting is unlikely to mend gets a few tries.
"""

from random import Random

from perdure.fabric.log.effect_progress import ModelFailures
from perdure.kernel.agent.bounds import Retry
from perdure.kernel.core.errors import ModelError

FEW_ATTEMPTS = 3
"""For what is no outage. An outage gets as many, however long the pauses or the tries have taken."""

UNAVAILABLE_SECONDS = 600
"""How long a failing provider is tried. That outlasts a restart or a spike, and somebody then hears of it."""

RATE_LIMITED_SECONDS = 3600
"""How long 429s are waited out, in which a large batch gets through. It also bounds a mix of failures."""

MAX_RETRY_AFTER = 86_400
"""The longest pause, in seconds, that a provider's `Retry-After` can ask for: that of a daily quota."""

MAX_SPREAD = 30
"""The most seconds over which the runs that one pause has held back return."""

FIRST_RECHECK = 60
"""The seconds after which a run that is far back in a queue looks again. Those ahead may be cancelled."""


def gives_up(retries: Retry, error: ModelError, count: int, failures: ModelFailures, now: float) -> bool:
    """`count` and `failures` include this error."""
    if not error.retryable:
        return True
    if retries.attempts is not None:
        return count >= retries.attempts
    if count >= FEW_ATTEMPTS and now >= failures.since + RATE_LIMITED_SECONDS:
        return True
    if error.code == "rate_limited" or failures.in_a_row < FEW_ATTEMPTS:
        return False
    is_outage = error.reached and error.code != "model_error"
    return not is_outage or now >= failures.in_a_row_since + UNAVAILABLE_SECONDS


def pause(retries: Retry, error: ModelError, count: int, seed: str) -> float:
    """The seconds until the next try. `seed` differs between calls, so that their tries drift apart."""
    seconds = retries.pause(count)
    if retries.attempts is None:
        if not seconds and count >= FEW_ATTEMPTS:
            seconds = 1  # or `Retry(initial=0)` would spin for as long as the outage lasts
        seconds *= Random(seed).uniform(0.5, 1)
    return max(seconds, min(error.retry_after or 0, MAX_RETRY_AFTER))


def after_pause(until: float, waited: float, seed: str) -> float:
    """When a call returns after a shared pause. The longer calls have waited, the more they spread."""
    return until + Random(seed).uniform(0, min(waited, MAX_SPREAD))


def in_queue(until: float, waited: float, now: float) -> float:
    """When a call that is due at `until` asks again. The time doubles, so a long wait costs few looks."""
    return min(until, now + max(waited, FIRST_RECHECK))
