"""Which failures a resume undoes, decided as the run stops.

A resume replays the body as if those effects were still under way, and tries them again. The candidates are
the failures that the run died of, and those of all its children, as one outage fails many at once.

A failure must stand if the body has acted on it, as by compensating or by calling a fallback. The body's
tasks may share anything, so only the body can say whether it has: it is replayed without the failure, which
performs nothing, and must still ask for every effect in its log.
"""

from functools import partial

from perdure.fabric.engine.body import body_of
from perdure.fabric.engine.effects.timer import Timer
from perdure.fabric.engine.replay import Diverged, Replay
from perdure.fabric.engine.scope import RunScope
from perdure.fabric.log.events import RUN_CANCELLED, THE_CANCEL, DecodedEvent
from perdure.fabric.log.mailbox import Mailbox
from perdure.fabric.log.writer import Journal, RunLog, read_journal
from perdure.kernel.core.errors import Stopped


async def to_retry(scope: RunScope, replay: Replay, error: BaseException | None) -> list[str]:
    """The field `retry` of the event that stops the run."""
    log = scope.log
    progress = log.progress
    takes_cancel_back = progress.cancel and "given_up_at" in progress.cancel and not replay.has_cleaned_up
    candidates = {*progress.children.failed.values(), *(replay.causes(error) if error else ())}
    earlier = [key for key in replay.failures[: replay.failures_before_last_ask] if key in candidates]
    # The body has asked for nothing since these, so it has not acted on them.
    latest = [key for key in replay.failures[replay.failures_before_last_ask :] if key in candidates]
    if takes_cancel_back:
        latest.append(THE_CANCEL)
    if not earlier:
        return latest

    await log.commit()
    journal = await read_journal(log.store, await log.store.run(log.run.tenant, log.run.id))
    # A bisection, for the longest run of last failures that can go. The rest stand.
    standing = len(earlier)
    too_few = -1
    guess = 0  # as a rule all can go
    while standing - too_few > 1:
        if await _replays_without([*earlier[guess:], *latest], scope, replay, journal):
            standing = guess
        else:
            too_few = guess
        guess = (too_few + standing) // 2
    return [*earlier[standing:], *latest]


async def _replays_without(keys: list[str], scope: RunScope, live: Replay, journal: Journal) -> bool:
    store = scope.log.store
    run = scope.log.run
    ending = DecodedEvent(RUN_CANCELLED.kind, store.clock.now(), {"reason": "", "retry": keys})
    stored = [*journal.events, ending]
    log = RunLog(store, run, Journal(stored, journal.link), Mailbox(store, run))
    trial = RunScope(scope.services, log, None, scope.lease_unbroken_since)
    replay = Replay(log, trial.in_flight, partial(Timer, trial), strict=False)
    try:
        await replay.catch_up(await body_of(trial, replay), stored)
    except (Diverged, Stopped):
        return False
    finally:
        log.close()
        replay.drop()
    return replay.unasked <= live.unasked
