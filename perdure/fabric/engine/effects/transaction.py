"""A tool whose writes commit with its result, which goes to the run as a message. No doubt is possible."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import cast

from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.log.effect_progress import EffectProgress
from perdure.fabric.log.events import Error
from perdure.fabric.log.late_results import as_message
from perdure.fabric.log.outcomes import Done, Failed, Outcome, TryAgain, Unknown, from_message, not_executed
from perdure.fabric.log.requests import outcome_subject
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.store import new_id
from perdure.kernel.core.errors import ConfigError, ToolFailed, Unavailable
from perdure.kernel.runtime.backend import Transactional
from perdure.kernel.runtime.commit import Commit
from perdure.kernel.tools.tool import ToolRules

RECONNECTS = 10
"""How often a call whose connection broke is tried again, if its `retries` is less. That covers 5 minutes."""


async def transact(
    log: RunLog,
    call: EffectProgress,
    attempt: Attempt,
    invoke: Callable[[], Awaitable[Outcome | Unknown]],
    retries: int,
) -> Outcome:
    if getattr(log.store.backend, "transaction", None) is None:
        raise ToolFailed(call.tool, "ConfigError", 'effect="transaction" needs a postgresql:// database.')
    failure: Outcome | None = None
    try:
        async with cast(Transactional, log.store.backend).transaction() as transaction:
            attempt.ctx = replace(attempt.ctx, connection=transaction.connection)
            outcome = await invoke()
            if isinstance(outcome, Done):
                await transaction.commit(_delivery(log, call, outcome))
            elif not isinstance(outcome, Unknown):
                failure = outcome
    except Exception as error:
        tries = max(retries, RECONNECTS) if isinstance(error, Unavailable) else retries
        # One `ConfigError` is for a tool that commits by itself, whose writes another try would repeat.
        if call.failures < tries and not isinstance(error, ConfigError):
            failure = TryAgain(attempt.error(error), backoff=True)
        else:
            failure = Failed(attempt.error(error))
    # This waits for the run's row, so the transaction is over by then, even if its reply was lost.
    await log.commit()
    await log.mailbox.sync()
    return delivered_outcome(log, call, failure)


def no_connection(rules: ToolRules, call: EffectProgress) -> Outcome:
    """The outcome of a call whose timeout has passed while it waited for a connection."""
    error: Error = {
        "type": "TimeoutError",
        "message": f"No connection came free within its timeout of {rules.timeout:g} s, so it did not run. "
        "Look for slow transactions, or raise the setting pool_size.",
    }
    return TryAgain(error, backoff=True) if call.failures < rules.retries else Failed(error)


def delivered_outcome(log: RunLog, call: EffectProgress, otherwise: Outcome | None = None) -> Outcome:
    """The result was committed with the tool's writes, or neither was."""
    if message := log.take(outcome_subject(log, call.attempt_id)):
        return from_message(message)
    return otherwise or TryAgain(not_executed("Its transaction was rolled back."))


def _delivery(log: RunLog, call: EffectProgress, outcome: Done) -> Commit:
    run = log.run
    subject = outcome_subject(log, call.attempt_id)
    message = log.store.message(run.id, subject, as_message(log.store, run, outcome), what="Its result")
    # The epoch keeps a worker that has lost the run from committing after its successor.
    return Commit(
        id=new_id(), tenant=run.tenant, run_id=run.id, at=message.at, epoch=run.epoch, deliver=(message,)
    )
