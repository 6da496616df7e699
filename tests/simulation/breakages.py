"""Ways to break the engine, each with the check that must notice. They show that the simulation can fail."""

import __future__

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from perdure.fabric.commands import erasing, pausing, rewinding, schedules, settle, starting, topics
from perdure.fabric.engine import risk
from perdure.fabric.engine.agent_context import AgentContext
from perdure.fabric.engine.driver import Driver
from perdure.fabric.engine.effects import inheritance, model_retries
from perdure.fabric.engine.effects.attempt import Attempt
from perdure.fabric.engine.effects.base import BaseEffect
from perdure.fabric.engine.effects.call import Call
from perdure.fabric.engine.effects.child import ChildCall
from perdure.fabric.engine.effects.child_outcome import ChildOutcome
from perdure.fabric.engine.effects.doubt import OwnAttempt
from perdure.fabric.engine.effects.earlier_attempt import EarlierAttempt
from perdure.fabric.engine.effects.metering import MeteredCalls
from perdure.fabric.engine.effects.model import ModelCall
from perdure.fabric.engine.effects.tool import ToolCall
from perdure.fabric.engine.finish import Finish
from perdure.fabric.engine.replay import Replay
from perdure.fabric.engine.workflow_context import WorkflowContext
from perdure.fabric.log import cancels, closing, history, made_calls, writer
from perdure.fabric.log.branches import ReplacedRuns
from perdure.fabric.log.fingerprints import Generated
from perdure.fabric.log.pipeline import CommitPipeline
from perdure.fabric.log.unconfirmed import UnconfirmedCalls
from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.pauses import PauseWatch
from perdure.fabric.storage.retry import Backoff
from perdure.fabric.workers.routing import RunRouter
from perdure.fabric.workers.worker import Worker
from perdure.infrastructure.storage import rules


class Breakage(NamedTuple):
    check: str
    function: Callable
    old: str
    new: str
    seed: int = 0
    """Where the search begins. It only saves time: if the engine's schedule shifts, a later seed will do."""
    focus: str | None = None
    """For `simulate`."""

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
        rules._judge_run,
        "(run.epoch, run.seq) != (commit.fence.epoch, commit.fence.seq)",
        "run.seq != commit.fence.seq",
        seed=17,
    ),
    "no-barrier": Breakage("intent_before_effect", BaseEffect._act, "await self._barrier()", "True", seed=1),
    "no-mail-counter": Breakage(
        "every_run_finishes",
        rules._judge_run,
        "commit.mail != run.mail",
        "(not commit.next or commit.next.status.ended) and commit.mail != run.mail",
        seed=45,
    ),
    "no-doubt": Breakage("once_never_repeats", ToolCall.prepare, "and self._in_doubt", "and False", seed=4),
    "doubt-dropped-at-the-end": Breakage(
        "no_effect_lost",
        closing._close_call,
        "call.running == Effect.ONCE and not call.request",
        "False",
        seed=184,
    ),
    "unknown-error-trusted": Breakage(
        "once_never_repeats", Attempt._outcome_of_once, "else Risk.POSSIBLE", "else Risk.NONE", seed=7
    ),
    "every-value-error-corrects": Breakage(
        "once_never_repeats", risk.is_correction, " and _raised_on_purpose(error)", "", seed=25
    ),
    "no-quiet": Breakage(
        "once_never_repeats", OwnAttempt._reconcile, "over_at + self._rules.quiet", "over_at", seed=27
    ),
    "no-quiet-before-a-retry": Breakage(
        "once_never_repeats", EarlierAttempt._reconcile, "over_at + self._rules.quiet", "over_at", seed=12
    ),
    "paused-worker-taken-for-dead": Breakage(
        "once_never_repeats",
        OwnAttempt._over_at,
        "await self._call.scope.services.is_present(progress.worker)",
        "False",
        focus="stalls",
        seed=70,
    ),
    "reworded-retry-let-through": Breakage(
        "once_never_repeats", UnconfirmedCalls._any_call_repeats, " or noted.step < self.step", "", seed=25
    ),
    "generated-values-compared": Breakage(
        "once_never_repeats", Generated.add, "self._uuids[digits[:_PREFIX]] = digits", "pass", seed=18
    ),
    "equal-calls-both-run": Breakage(
        "once_never_repeats", AgentContext.act, "first is effect or", "True or", seed=39
    ),
    "thread-forgets-failed-calls": Breakage(
        "once_never_repeats", history.earlier, "calls.carried()", "[]", seed=7
    ),
    "child-not-told-of-calls": Breakage(
        "once_never_repeats", ChildCall._prepare_start, '"unconfirmed": calls', '"unconfirmed": []', seed=18
    ),
    "stopped-child-forgotten": Breakage(
        "once_never_repeats",
        closing._close_child,
        "child in log.progress.children.unheard",
        "False",
        seed=18,
    ),
    "key-changes-with-attempt": Breakage(
        "stable_idempotency_key",
        ToolCall._attempt,
        "idempotency_key=key",
        "idempotency_key=f'{key}{number}'",
        seed=13,
    ),
    "messages-not-consumed": Breakage(
        "signals_arrive_once",
        RunLog.take,
        "self._pipeline.buffer_for(0).consume += (message.id,)",
        "pass",
        seed=19,
    ),
    "no-takeover": Breakage("every_run_finishes", Worker._upkeep, "if self._heartbeat.steady:", "if False:"),
    "lost-claim-kept": Breakage(
        "every_run_finishes", Worker._upkeep, "await self._hand_back(run)", "pass", seed=3
    ),
    "barrier-ignores-cancel": Breakage(
        "no_barrier_past_cancel", BaseEffect._barrier, "mailbox.has_cancel or ", "", seed=8
    ),
    "child-starts-past-cancel": Breakage(
        "no_child_past_cancel", RunLog.commit_unless_cancelled, "_ALL_BUT_CANCELS", "ALL_MAIL", seed=15
    ),
    "awaited-signal-overlooked": Breakage("every_run_finishes", Driver._park, "waits.signals", "()", seed=87),
    "mail-wakes-an-ended-run": Breakage(
        "moves_are_legal", rules._deliver, "parked = ", "parked = run.status.ended or ", seed=9
    ),
    "no-approval": Breakage(
        "approval_before_call", Call._authorize, "if needed or self._problem", "if False", seed=1
    ),
    "second-decision-acknowledged": Breakage(
        "first_decision_stands", settle.settle, "required=True", "required=False", seed=37
    ),
    "no-thread-queue": Breakage(
        "thread_in_order", rules._start, "joins and tables.first_unfinished(thread) is None", "joins", seed=9
    ),
    "calls-left-open": Breakage(
        "thread_stays_valid", closing.close_effect, "_close_call(log, effect)", "pass", seed=31
    ),
    "children-left-running": Breakage(
        "ending_closes_all", cancels.cancel_child, "if child in running and", "if False and", seed=50
    ),
    "reply-not-committed": Breakage(
        "reply_before_next_call",
        ModelCall.prepare,
        "log.committed < scope.prompt.last_reply",
        "False",
        seed=27,
    ),
    "ancestors-not-charged": Breakage(
        "spend_reaches_ancestors",
        CommitPipeline._build,
        "self._payers if changes.spend else ()",
        "()",
        seed=8,
    ),
    "tokens-charged-twice": Breakage(
        "nothing_charged_twice",
        MeteredCalls.charge,
        "if unpriced else usage)",
        "if unpriced else usage + usage)",
        seed=3,
    ),
    "one-child-too-many": Breakage("budget_holds", rules._judge, "children >= most", "children > most"),
    "tokens-not-counted": Breakage(
        "budget_holds", ModelCall.prepare, "scope.budget.counts and", "False and", seed=7
    ),
    "overtaken-commit-applied": Breakage(
        "log_is_whole",
        rules._judge_run,
        "(run.epoch, run.seq) != (commit.fence.epoch, commit.fence.seq)",
        "run.epoch != commit.fence.epoch",
        seed=3,
    ),
    "mail-crosses-tenants": Breakage(
        "tenants_stay_apart",
        rules._deliver,
        "tables.run(commit.tenant, message.run_id)",
        "tables.run('default', message.run_id) or tables.run(commit.tenant, message.run_id)",
        seed=18,
    ),
    "idempotent-call-taken-as-done": Breakage(
        "no_effect_lost",
        ToolCall._invoke,
        "outcome = await self._run_tool(attempt, tool)",
        "outcome = Done(self._arguments['label']) "
        "if self.name == 'put' and self.progress.attempt > 1 else await self._run_tool(attempt, tool)",
        seed=75,
    ),
    "every-run-gets-the-first-turn": Breakage(
        "thread_in_order", rules._start, "new.agent, new.thread)", "new.agent, new.id)", seed=9
    ),
    "due-time-dropped": Breakage(
        "schedule_fires_once",
        schedules.fire,
        'for id in data["pending"]:',
        'for id in data["pending"][1:]:',
        seed=4,
    ),
    "chain-not-carried": Breakage("log_is_whole", writer.read_journal, "entries[-1].link", "b''"),
    "values-not-recorded": Breakage(
        "replay_agrees", Replay.recorded_value, "if name not in values:", "if True:", seed=8
    ),
    "cancel-ignored-at-the-end": Breakage(
        "cancel_is_honoured",
        Finish.commit,
        "not self._error or scope.cancel_pending",
        "(self._replay.finished and self._replay.finished.cancelled()) or log.mailbox.peek('force')",
        seed=10,
    ),
    "timers-ring-early": Breakage(
        "only_expected_failures",
        WorkflowContext.sleep.__wrapped__,
        '_seconds(duration, "The sleep")',
        "0",
        seed=8,
    ),
    "sibling-stays-cancelled": Breakage(
        "resume_reaches_the_tree",
        ChildOutcome._is_of_an_earlier_try,
        '"given_up_at" in last',
        "False",
        seed=72,
    ),
    "compensated-child-goes-on": Breakage(
        "final_cancel_stands",
        Finish.commit,
        "None if self._replay.has_cleaned_up else ",
        "",
        focus="compensation",
        seed=2,
    ),
    "interrupt-in-two-commits": Breakage(
        "interrupt_is_whole",
        starting.way_for,
        "asked.busy is not Busy.INTERRUPT",
        "True",
        focus="desk",
        seed=5,
    ),
    "last-steering-missed": Breakage(
        "words_heard_once",
        Finish._go_round_again,
        "notes.take_steering(log, progress.steps + 1)",
        "pass",
        focus="desk",
        seed=32,
    ),
    "publication-dropped": Breakage(
        "publication_is_whole",
        topics.take_over,
        "await _spread(store, mine)",
        "await records.remove(mine.key)",
        focus="publishing",
        seed=130,
    ),
    "erased-thread-still-follows": Breakage(
        "erasing_is_whole",
        erasing._clear_later_work,
        "await store.follows.unfollow(thread, None)",
        "pass",
        focus="desk",
        seed=2,
    ),
    "no-tombstones": Breakage(
        "erased_id_stays_used",
        rules._judge,
        " or tables.has_tombstone(commit.tenant, id)",
        "",
        focus="desk",
        seed=2,
    ),
    "first-worker-blocks": Breakage(
        "run_finds_its_build",
        RunRouter.pass_on_or_block,
        "if others - passed_by - fallbacks:",
        "if False:",
        focus="deploy",
        seed=1,
    ),
    "outage-spends-attempts": Breakage(
        "outage_fails_no_run",
        model_retries.gives_up,
        " and now >= failures.since + RATE_LIMITED_SECONDS",
        "",
        focus="outage",
        seed=2,
    ),
    "pause-is-overlooked": Breakage(
        "pause_stops_effects",
        PauseWatch.may_cover,
        "return tenant",
        "return False and tenant",
        focus="pause",
        seed=3,
    ),
    "unpause-skips-leased-runs": Breakage(
        "unpause_wakes_all",
        pausing._needs_waking,
        "run.status is Status.RUNNING or ",
        "",
        focus="pause",
        seed=64,
    ),
    "rewind-forgets-its-children": Breakage(
        "once_never_repeats", inheritance.child_start, 'if "rewinds" in start:', "if False:", focus="rewind"
    ),
    "rewind-ignores-failed-calls": Breakage(
        "once_never_repeats",
        made_calls._took_no_effect,
        "not may_have_happened(data)",
        "True",
        focus="rewind",
        seed=2,
    ),
    "two-rewinds-at-once": Breakage(
        "one_rewind_at_a_time", rewinding._write, "alone=True", "alone=False", focus="rewind", seed=1
    ),
    "rewind-detaches-again": Breakage(
        "rewind_detaches_once", ChildCall._compare, "if not self._detach:", "if True:", focus="rewind", seed=2
    ),
    "both-branches-shown": Breakage(
        "rewind_shows_one_branch",
        ReplacedRuns.hides,
        "self._runs.add(run_id)",
        "pass",
        focus="rewind",
        seed=1,
    ),
    "commit-not-resent": Breakage(
        "no_engine_error", Backoff.pause, "if hopeless or", "if self._retry_for == FOREVER or"
    ),
}
