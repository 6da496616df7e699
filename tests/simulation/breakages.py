"""Ways to break the engine, each with the check that must notice. They show that the simulation can fail."""

import __future__

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from perdure.fabric.dispatch import ending, requests, schedules
from perdure.fabric.engine import risk
from perdure.fabric.engine.conclusion import Conclusion
from perdure.fabric.engine.context import RunContext
from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.doubt import EarlierAttempt, OwnAttempt
from perdure.fabric.engine.effects.gated import GatedCall
from perdure.fabric.engine.effects.model_call import ModelCall
from perdure.fabric.engine.effects.tool_call import ToolCall
from perdure.fabric.engine.execution import Execution
from perdure.fabric.engine.turn import Turn
from perdure.fabric.log import history
from perdure.fabric.log.fingerprints import Generated
from perdure.fabric.log.patience import Backoff
from perdure.fabric.log.runlog import RunLog
from perdure.fabric.log.unconfirmed import UnconfirmedCalls
from perdure.fabric.workers.worker import Worker
from perdure.infrastructure import tables


class Breakage(NamedTuple):
    check: str
    function: Callable
    old: str
    new: str
    seed: int = 0
    """Where the search begins. It only saves time: if the engine's schedule shifts, a later seed will do."""

    @contextmanager
    def applied(self):
        """Swaps the function's code, which also reaches those who imported it by name."""
        function, source = self.function, inspect.getsource(self.function)
        if source.count(self.old) != 1:
            raise LookupError(
                f"{function.__qualname__} no longer has `{self.old}` once. Update the breakage."
            )
        broken, scope = textwrap.dedent(source.replace(self.old, self.new)), {}
        exec(
            compile(broken, "<broken>", "exec", __future__.annotations.compiler_flag),
            function.__globals__,
            scope,
        )
        sound, function.__code__ = function.__code__, inspect.unwrap(scope[function.__name__]).__code__
        try:
            yield
        finally:
            function.__code__ = sound


BREAKAGES = {
    "no-fencing": Breakage(
        "one_writer",
        tables._judge_run,
        "(run.epoch, run.seq) != (commit.fence.epoch, commit.fence.seq)",
        "run.seq != commit.fence.seq",
        seed=6,
    ),
    "no-barrier": Breakage("intent_before_effect", ToolCall._once, "await self._barrier()", "True"),
    "no-mail-counter": Breakage(
        "every_run_finishes",
        tables._judge_run,
        "commit.mail != run.mail",
        "commit.next.status.ended and commit.mail != run.mail",
        seed=18,
    ),
    "no-doubt": Breakage("once_never_repeats", ToolCall.perform, "if self._in_doubt", "if False", seed=9),
    "doubt-dropped-at-the-end": Breakage(
        "no_effect_lost",
        ending._close_call,
        "trail.running == Effect.ONCE and not trail.request",
        "False",
        seed=249,
    ),
    "unknown-error-trusted": Breakage(
        "once_never_repeats", Attempt._outcome_of_once, "else Risk.POSSIBLE", "else Risk.NONE", seed=4
    ),
    "every-value-error-corrects": Breakage(
        "once_never_repeats", risk.is_correction, " and _raised_on_purpose(error)", "", seed=4
    ),
    "no-quiet": Breakage(
        "once_never_repeats", OwnAttempt._reconcile, "over_at + self._quiet", "over_at", seed=57
    ),
    "no-quiet-before-a-retry": Breakage(
        "once_never_repeats", EarlierAttempt._reconcile, "over_at + self._quiet", "over_at", seed=21
    ),
    "paused-worker-taken-for-dead": Breakage(
        "once_never_repeats",
        OwnAttempt._over_at,
        "await services.is_present(trail.worker)",
        "False",
        seed=129,
    ),
    "reworded-retry-let-through": Breakage(
        "once_never_repeats", UnconfirmedCalls._any_call_repeats, " or noted.step < self.step", "", seed=4
    ),
    "generated-values-compared": Breakage(
        "once_never_repeats", Generated.add, "self._uuids[digits[:_PREFIX]] = digits", "pass", seed=24
    ),
    "equal-calls-both-run": Breakage(
        "once_never_repeats", Turn.act, "first is effect or", "True or", seed=20
    ),
    "thread-forgets-failed-calls": Breakage(
        "once_never_repeats", history.earlier, "calls.carried()", "[]", seed=24
    ),
    "child-not-told-of-calls": Breakage(
        "once_never_repeats", ChildCall._start, '"unconfirmed": calls', '"unconfirmed": []', seed=4
    ),
    "stopped-child-forgotten": Breakage(
        "once_never_repeats", ending._close_child, "child in log.ledger.unheard", "False", seed=24
    ),
    "key-changes-with-attempt": Breakage(
        "stable_idempotency_key", ToolCall._attempt, "idempotency_key=key", "idempotency_key=f'{key}{number}'"
    ),
    "messages-not-consumed": Breakage(
        "signals_arrive_once", RunLog.take, "self.pending.consume += (mail.id,)", "pass", seed=20
    ),
    "no-takeover": Breakage(
        "every_run_finishes", Worker._upkeep, "if self._heartbeat.steady:", "if False:", seed=3
    ),
    "lost-claim-kept": Breakage(
        "every_run_finishes", Worker._upkeep, "await self._hand_back(run)", "pass", seed=9
    ),
    "barrier-ignores-cancel": Breakage(
        "no_barrier_past_cancel", ToolCall._barrier, " or self.execution.cancelling", "", seed=71
    ),
    "no-approval": Breakage(
        "approval_before_call", GatedCall._authorize, "not (problem or needed)", "True", seed=12
    ),
    "second-decision-acknowledged": Breakage(
        "first_decision_stands", requests.settle, "required=True", "required=False", seed=28
    ),
    "no-thread-queue": Breakage(
        "thread_in_order", tables._start, "joins and tables.first_unfinished(thread) is None", "joins", seed=8
    ),
    "calls-left-open": Breakage(
        "thread_stays_valid", ending.close_trail, "_close_call(log, trail)", "pass", seed=65
    ),
    "children-left-running": Breakage(
        "ending_closes_all",
        ending._cancel_child,
        "if child in log.ledger.children and",
        "if False and",
        seed=1,
    ),
    "reply-not-committed": Breakage(
        "reply_before_next_call",
        ModelCall.perform,
        "self.log.committed < execution.last_reply",
        "False",
        seed=4,
    ),
    "ancestors-not-charged": Breakage(
        "spend_reaches_ancestors", RunLog._build, "self.payers if changes.spend else ()", "()"
    ),
    "tokens-charged-twice": Breakage(
        "nothing_charged_twice",
        ModelCall._charge,
        "if unpriced else usage)",
        "if unpriced else usage + usage)",
    ),
    "one-child-too-many": Breakage("budget_holds", tables._judge, "children >= most", "children > most"),
    "tokens-not-counted": Breakage(
        "budget_holds", ModelCall.perform, "execution.allowance.counts and", "False and", seed=8
    ),
    "overtaken-commit-applied": Breakage(
        "log_is_whole",
        tables._judge_run,
        "(run.epoch, run.seq) != (commit.fence.epoch, commit.fence.seq)",
        "run.epoch != commit.fence.epoch",
        seed=359,
    ),
    "mail-crosses-tenants": Breakage(
        "tenants_stay_apart",
        tables._deliver,
        "tables.run(commit.tenant, message.run_id)",
        "tables.run('default', message.run_id) or tables.run(commit.tenant, message.run_id)",
    ),
    "idempotent-call-taken-as-done": Breakage(
        "no_effect_lost",
        ToolCall._try,
        "return await self._invoke(attempt, tool)",
        "return {'outcome': 'done', 'result': self._arguments['label']} "
        "if self.name == 'put' and self.trail.attempt > 1 else await self._invoke(attempt, tool)",
        seed=62,
    ),
    "every-run-gets-the-first-turn": Breakage(
        "thread_in_order", tables._start, "new.agent, new.thread)", "new.agent, new.id)", seed=8
    ),
    "due-time-dropped": Breakage(
        "schedule_fires_once",
        schedules.fire,
        'for id in data["pending"]:',
        'for id in data["pending"][1:]:',
        seed=6,
    ),
    "chain-not-carried": Breakage("log_is_whole", RunLog.load, "self._link = entry.link", "pass"),
    "values-not-recorded": Breakage("replay_agrees", Execution.mark, "if name not in marks:", "if True:"),
    "cancel-ignored-at-the-end": Breakage(
        "cancel_is_honoured",
        Conclusion.commit,
        "self._error and not execution.cancelling",
        "not (self._main and self._main.cancelled()) and not log.mailbox.peek('force')",
        seed=139,
    ),
    "timers-ring-early": Breakage(
        "only_expected_failures", RunContext.sleep.__wrapped__, '_seconds(duration, "The sleep")', "0", seed=1
    ),
    "commit-not-resent": Breakage(
        "no_engine_error", Backoff.pause, "if hopeless or", "if self._patience == math.inf or", seed=1
    ),
}
