"""A tool whose writes commit with its result, which goes to the run as a message. No doubt is possible."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import cast

from perdure.fabric.dispatch import asking
from perdure.fabric.dispatch.outcomes import with_stored_result
from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.engine.effects.effect import Effect
from perdure.fabric.log.store import Data, new_id
from perdure.kernel.core.errors import ConfigError, ToolFailed, Unavailable
from perdure.kernel.runtime.backend import Transactional
from perdure.kernel.runtime.commit import Commit

ROLLED_BACK: Data = {"outcome": "retry", "type": "NotExecuted", "message": "Its transaction was rolled back."}

RECONNECTS = 10
"""How often a call whose connection broke is tried again, if its `retries` is less."""


async def transact(
    effect: Effect, attempt: Attempt, invoke: Callable[[], Awaitable[Data | None]], retries: int
) -> Data:
    log, store, run = effect.log, effect.log.store, effect.log.run
    if getattr(store.backend, "transaction", None) is None:
        raise ToolFailed(
            effect.trail.tool, "ConfigError", 'effect="transaction" needs a postgresql:// database.'
        )
    subject, outcome = asking.outcome_subject(log, effect.trail.attempt_id), None
    try:
        async with cast(Transactional, store.backend).transaction() as transaction:
            attempt.ctx = replace(attempt.ctx, connection=transaction.connection)
            outcome = await invoke()
            if outcome and outcome["outcome"] == "done":
                message = store.message(
                    run.id, subject, with_stored_result(store, run, outcome), what="Its result"
                )
                # The epoch keeps a worker that has lost the run from committing after its successor.
                commit = Commit(
                    id=new_id(),
                    tenant=run.tenant,
                    run_id=run.id,
                    at=message.at,
                    epoch=run.epoch,
                    deliver=(message,),
                )
                outcome = None
                await transaction.commit(commit)
    except Exception as error:
        # One such mistake is a tool that commits by itself, whose writes another try would repeat.
        again = not isinstance(error, ConfigError) and effect.trail.failures < (
            max(retries, RECONNECTS) if isinstance(error, Unavailable) else retries
        )
        outcome = {
            **({"outcome": "retry", "backoff": True} if again else {"outcome": "failed"}),
            **attempt.failure(error),
        }
    # This waits for the run's row, so the transaction is over by then, even if its reply was lost.
    await log.commit()
    await log.mailbox.read()
    return log.take(subject) or outcome or ROLLED_BACK
