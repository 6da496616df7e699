"""The guarantees. They are judged from the backend's tables and the outside ledger, not the engine's word."""

import json
import re
from collections import Counter, defaultdict

from perdure import EventKind as Kind
from perdure import ToolResult, ToolUse
from perdure.fabric.states import MOVES
from perdure.kernel.runtime.commit import Outcome
from tests.simulation import deploy, desk, outage, pause, rewind
from tests.simulation.loop import PROCESS
from tests.simulation.model import is_script
from tests.simulation.tools import ONCE, RAISED, deed

CHECKS = {
    "once_never_repeats": "No deed takes effect twice, unless a person said so. No attempt begins twice.",
    "intent_before_effect": "A `once` or `idempotent` tool starts only after its intent is committed.",
    "stable_idempotency_key": "Every attempt of a call has the same key, and no other deed has it.",
    "no_effect_lost": "What is logged as done took effect. A `once` effect is logged, or known as possible.",
    "one_writer": "Only the holder of the current lease writes to a run's log.",
    "log_is_whole": "Events have no gaps, their chain verifies, and only a resume follows an ending.",
    "every_run_finishes": "Once the faults stop, every run ends, even if no wake-up arrives.",
    "only_expected_failures": "Only a model, a tool or a budget fails a run. Timers and answers are right.",
    "replay_agrees": "No run is blocked as diverged, and a finished run replays.",
    "signals_arrive_once": "Each signal is received once, in the order of sending.",
    "approval_before_call": "A guarded tool starts only after an approval of those arguments.",
    "first_decision_stands": "Every decision that was acknowledged is the one stored and acted on.",
    "no_barrier_past_cancel": "No tool starts on an intent that was committed over an unread cancel.",
    "no_child_past_cancel": "No run starts a child, attached or detached, over an unread cancel.",
    "moves_are_legal": "A commit changes a run's status only as the table of moves allows.",
    "cancel_is_honoured": "A run that got a cancel never parks over it or completes, and is told once.",
    "thread_in_order": "A thread's runs go one at a time, in the order in which their starts arrived.",
    "thread_stays_valid": "The model is never shown a tool call without its one result.",
    "reply_before_next_call": "A model call starts only once the previous reply is committed.",
    "ending_closes_all": "The commit that ends a run closes its requests and cancels its children.",
    "spend_reaches_ancestors": "A run is charged with the children and logged tokens of its whole tree.",
    "nothing_charged_twice": "A run is charged with no more tokens than the model gave to its tree.",
    "budget_holds": "No child or model call starts past a budget, and only a spent budget stops a run.",
    "tenants_stay_apart": "No commit changes another tenant's runs, and no tool or model gets its data.",
    "schedule_fires_once": "A due time starts exactly one run.",
    "no_engine_error": "The engine logs no error, and no task dies unobserved.",
    "resume_reaches_the_tree": "No body hears of its own cancel of a child that could have gone on.",
    "final_cancel_stands": "No run goes on that a person has cancelled, or that has compensated.",
    **desk.CHECKS,
    **deploy.CHECKS,
    **outage.CHECKS,
    **pause.CHECKS,
    **rewind.CHECKS,
}
ENDINGS = (Kind.RUN_COMPLETED, Kind.RUN_FAILED, Kind.RUN_CANCELLED)
GIVEN_UP = "Its parent no longer waits for it."
FAILURES = {*RAISED, "Denied", "Failed", "Interrupted", "OutcomeUnknown", "RunCancelled", "RunFailed"}


def _tokens(replies):
    return sum(data["usage"]["input_tokens"] + data["usage"]["output_tokens"] for _, data in replies)


def _rules_out(decision):
    return decision["outcome"] != "done" and decision.get("risk") != "possible"


def _owner(label):
    return label.partition(":")[0]


class Checks:
    def __init__(self, world):
        self._world, self._tables = world, world.backend._tables
        self.violations = []
        self.effects = {}
        """The outside ledger: the label of each attempt that has taken effect."""
        self.decisions, self._repeats_allowed = [], Counter()
        self._begun, self._keys, self._tags = set(), {}, {}
        self.served, self._stored = Counter(), set()
        self._events, self._tag_of, self._submitted = {}, {}, {}
        self._cancels = defaultdict(dict)
        """The cancels that hold for each run, by message id, with how long its log was when each came."""

    def expect(self, check, holds, detail):
        assert check in CHECKS
        if not holds and not self._world.over:
            self.violations.append((check, f"at {self._world.loop.now:.3f} s: {detail}"))
            self._world.note("VIOLATION", check, detail)

    def events(self, key, *kinds):
        seen = self._events.setdefault(key, [])
        seen += [(each, json.loads(each.data)) for each in self._tables.logs[key][len(seen) :]]
        return [(each.seq, data) for each, data in seen if each.kind in kinds]

    def has_cancel(self, key):
        return bool(self._cancels[key])

    def _is_cleaning_up(self, key):
        """Whether the body has been handed a cancel that still holds."""
        since = min(self._cancels[key].values())
        return any(seq > since for seq, _ in self.events(key, Kind.RUN_CANCELLING))

    def _requests(self, key):
        tenant, run_id = key
        return [
            each
            for at, each in self._tables.requests.items()
            if (at[0], each.lineage[-1]) == (tenant, run_id)
        ]

    def _beneath(self, run):
        runs = self._tables.runs.values()
        return [each for each in runs if each.tenant == run.tenant and run.id in each.lineage[:-1]]

    # As things happen.

    def tool_begins(self, ctx, label, once):
        """Gives the attempt, as (tenant, run, the call's key, number)."""
        key, worker = (ctx.tenant, ctx.run_id), PROCESS.get().worker
        self._world.note("tool", label, ctx.attempt)
        self._world.tool_began.set()
        self._world.pauses.effect_begins(key)
        self.expect("tenants_stay_apart", _owner(label) == ctx.tenant, (key, label))
        intents = [
            (seq, data)
            for seq, data in self.events(key, Kind.TOOL_STARTED)
            if (data["arguments"].get("label"), data["attempt"]) == (label, ctx.attempt)
            and data.get("worker", worker) == worker
        ]
        self.expect("intent_before_effect", intents, (label, ctx.attempt))
        if not intents:
            return (*key, label, ctx.attempt)
        seq, intent = intents[-1]
        call = (*key, intent["key"])
        attempt = (*call, ctx.attempt)
        for name, value in ((call, ctx.idempotency_key), (ctx.idempotency_key, deed(label))):
            self.expect("stable_idempotency_key", self._keys.setdefault(name, value) == value, label)
        self.expect("once_never_repeats", not once or attempt not in self._begun, attempt)
        self._begun.add(attempt)
        if seq > min(self._cancels[key].values(), default=seq):
            self.expect("no_barrier_past_cancel", self._is_cleaning_up(key), attempt)
        if intent["tool"] == "guarded":
            approved = [
                json.loads(each.data)["arguments"]
                for each in self._requests(key)
                if each.outcome and json.loads(each.outcome)["outcome"] == "approved"
            ]
            self.expect("approval_before_call", {"label": label} in approved, label)
        return attempt

    def allows_repeat(self, label):
        self._world.note("repeat allowed", label)
        self._repeats_allowed[deed(label)] += 1

    def takes_effect(self, attempt, label):
        self._world.note("effect", label)
        before = [*map(deed, self.effects.values())].count(deed(label))
        self.expect("once_never_repeats", before <= self._repeats_allowed[deed(label)], label)
        self.effects[attempt] = label

    def stores(self, label):
        self._world.note("stored", label)
        self._stored.add(label)

    def model_begins(self, tag, step, messages):
        self._world.note("model", tag, step)
        self._world.pauses.effect_begins(self._tags[tag])
        self._world.rewinds.model_begins(messages)
        blocks = [block for message in messages for block in message.blocks]
        calls = sorted(block.id for block in blocks if isinstance(block, ToolUse))
        results = sorted(block.call_id for block in blocks if isinstance(block, ToolResult))
        self.expect("thread_stays_valid", calls == results, tag)
        tenants = {_owner(each.text[2:]) for each in messages if is_script(each)}
        self.expect("tenants_stay_apart", tenants == {self._tags[tag][0]}, tag)
        if step:
            replies = self.events(self._tags[tag], Kind.MODEL_COMPLETED)
            self.expect("reply_before_next_call", len(replies) >= step, tag)
            if budget := self._world.budgets.get(self._tags[tag]):
                self.expect("budget_holds", _tokens(replies[:step]) < budget.tokens, tag)

    def committed(self, commit, verdict, before):
        """`before` is the run's row as the commit found it."""
        if verdict.outcome is not Outcome.APPLIED:
            return
        tables, key = self._tables, (commit.tenant, commit.run_id)
        run = tables.runs[key]
        if before and before.status != run.status:
            moves = {(source, rule.target) for rule in MOVES.values() for source in rule.sources}
            is_resumed = any(each.kind == Kind.RUN_RESUMED for each in commit.events)
            is_legal = (before.status, run.status) in moves and (is_resumed or not before.status.ended)
            self.expect("moves_are_legal", is_legal, (key, before.status, run.status))
            if before.status.ended:
                self._resumed(key, before)
        if commit.fence and commit.start and self.has_cancel(key):
            self.expect("no_child_past_cancel", self._is_cleaning_up(key), key)
        for new in commit.start:
            if new.agent == "clerk":
                tag = json.loads(json.loads(new.first.data)["input"])[0]
                self._tags[tag], self._tag_of[commit.tenant, new.id] = (commit.tenant, new.id), tag
            if new.not_before is None:
                self._submitted.setdefault((commit.tenant, new.agent, new.thread), []).append(new.id)
        for message in commit.deliver:
            target = tables.run(commit.tenant, message.run_id)
            # A child that has stopped finds its cancel if it is resumed.
            is_cancel = message.subject in ("cancel", "force") and target and target.status != "completed"
            unread = tables.unread.get((commit.tenant, message.run_id), ())
            if is_cancel and any(each.id == message.id for each in unread):  # or it was a duplicate
                self._cancels[target.tenant, target.id].setdefault(message.id, target.seq)
        for event in commit.events:
            if event.kind == Kind.CHILD_FAILED:
                reason = json.loads(event.data).get("reason")
                child = (commit.tenant, json.loads(event.data).get("child"))
                could_go_on = reason == GIVEN_UP and not self._has_final_cancel(child)
                self.expect("resume_reaches_the_tree", not could_go_on, child)
        if commit.fence and commit.events:
            self.expect("one_writer", before.epoch == commit.fence.epoch, key)
            self.expect("log_is_whole", before.seq + 1 == commit.events[0].seq, key)
        if any(each.kind != Kind.RUN_CANCELLED for each in commit.events) and not self.has_cancel(key):
            self._in_order(run)
        if commit.fence and commit.next and (run.status == "waiting" or run.wake_at):
            unread = [each.subject for each in tables.unread.get(key, ())]
            is_honoured = "cancel" not in unread or self._is_cleaning_up(key)
            self.expect("cancel_is_honoured", is_honoured, (key, "parks over its cancel"))
        if commit.next and commit.next.status == "blocked":
            if "diverged" in run.reason and run.agent == "billing":
                self._world.deploy.diverged(run)
            else:
                self.expect("replay_agrees", "diverged" not in run.reason, run.reason)
            self.expect("no_engine_error", "the worker failed" not in run.reason, run.reason)
        if commit.next and run.status.ended:
            open = [each.id for each in self._requests(key) if not each.outcome and each.kind != "doubt"]
            children = [each for each in self._beneath(run) if each.lineage[-2] == run.id]
            left = [c.id for c in children if not c.status.ended and not self.has_cancel((c.tenant, c.id))]
            self.expect("ending_closes_all", not open and not left, (key, open, left))

    def _has_final_cancel(self, key):
        return any(id.endswith(("/cancel", "/force")) for id in self._cancels[key])

    def _resumed(self, key, before):
        """A run that had ended goes on. Unless it is cleaning up, the cancels that it has read are void."""
        since = min(self._cancels[key].values(), default=before.seq)
        handed = [seq for seq, _ in self.events(key, Kind.RUN_CANCELLING) if seq > since]
        begun = self.events(key, Kind.TOOL_STARTED, Kind.CHILD_STARTED)
        has_compensated = handed and any(seq > handed[0] for seq, _ in begun)
        unread = {each.id for each in self._tables.unread.get(key, ())}
        read = {id: seq for id, seq in self._cancels[key].items() if id not in unread}
        is_final = any(id.endswith(("/cancel", "/force")) for id in read)
        if before.status == "cancelled":
            self._world.faults["cancel taken back"] += 1
            self.expect("final_cancel_stands", not (is_final or has_compensated), key)
        [(_, ending)] = self.events(key, *ENDINGS)[-1:]
        if not handed or "cancel" in ending["retry"]:
            self._cancels[key] = {id: before.seq for id in self._cancels[key] if id in unread}

    def _in_order(self, run):
        line = self._submitted.get((run.tenant, run.agent, run.thread), [])
        ahead = line[: line.index(run.id)] if run.id in line else []
        # A delayed run joins when a claim finds it due, which only its turn shows.
        ahead += [id for turn, id in self._tables.turns.get(run.address, ()) if turn < run.turn]
        found = (self._tables.run(run.tenant, id) for id in ahead)
        ended = all(each.status.ended for each in found if each)  # the others have been erased
        self.expect("thread_in_order", ended, (run.tenant, run.id))

    # At the end.

    def at_the_end(self):
        accounted = set()
        for key, run in self._tables.runs.items():
            self._log(key, run)
            self._outcome(key, run)
            if run.tenant != desk.TENANT and run.agent != "patient":
                self._spend(key, run)
            accounted |= self._accounted(key)
        lost = sorted(self.effects.keys() - accounted)
        self.expect("no_effect_lost", not lost, lost)
        for key, outcome in self.decisions:
            request = self._tables.requests[key]
            logged = self.events((key[0], request.lineage[-1]), Kind.REQUEST_CLOSED)
            acted = {data["outcome"] for _, data in logged if data["id"] == request.id}
            stored = json.loads(request.outcome)["outcome"]
            # A call that its run gives up is withdrawn, whatever was decided meanwhile.
            self.expect("first_decision_stands", {stored, *acted - {"withdrawn"}} == {outcome}, key)

    def _log(self, key, run):
        numbers = [each.seq for each in self._tables.logs[key]]
        self.expect("log_is_whole", numbers == list(range(1, run.seq + 1)), key)
        resumed = {seq - 1 for seq, _ in self.events(key, Kind.RUN_RESUMED)}
        failed = {seq for seq, _ in self.events(key, Kind.RUN_FAILED, Kind.RUN_CANCELLED)}
        endings = {seq for seq, _ in self.events(key, *ENDINGS)}
        self.expect("log_is_whole", endings - (failed & resumed) == {run.seq}, key)

    def _outcome(self, key, run):
        taken_back = sum("cancel" in data.get("retry", ()) for _, data in self.events(key, *ENDINGS))
        self.expect("cancel_is_honoured", len(self.events(key, Kind.RUN_CANCELLING)) <= 1 + taken_back, key)
        if run.status == "failed" and "has spent its Budget" in run.reason:
            self.expect("budget_holds", self._is_spent((run.tenant, run.lineage[0])), (key, run.reason))
        elif run.status == "failed":
            expected = re.search(
                "The model is down|(pay|send) failed|put failed with Denied", run.reason
            ) or self._flaky_was_final(run)
            self.expect("only_expected_failures", expected, (key, run.reason))
        else:
            told = self.has_cancel(key) or key in self._world.cancelled or run.tenant == desk.TENANT
            self.expect("cancel_is_honoured", run.status != "cancelled" or told, key)
        self.expect("cancel_is_honoured", run.status != "completed" or not self.has_cancel(key), key)
        for _, data in self.events(key, Kind.TOOL_FAILED, Kind.CHILD_FAILED):
            if data.get("code") == "budget_exceeded":
                self.expect("budget_holds", self._is_spent((run.tenant, run.lineage[0])), (key, data))
            else:
                self.expect("only_expected_failures", data["type"] in FAILURES, (key, data))
        heard = [data["value"] for _, data in self.events(key, Kind.SIGNAL_RECEIVED)]
        self.expect("signals_arrive_once", heard == list(range(len(heard))), (key, heard))

    def _flaky_was_final(self, run):
        """`flaky` fails once. A supervised run gets over that, unless something else took its one restart."""
        failed = (run.tenant, [run.id, *re.findall(r"Its child (\S+) failed", run.reason)][-1])
        restarted = self.events(failed, Kind.RUN_RETRYING)
        return "flaky failed" in run.reason and (restarted or self._tables.runs[failed].agent == "errand")

    def _spend(self, key, run):
        beneath = self._beneath(run)
        detached = self._detached(run)
        tokens = sum(
            data["usage"]["output_tokens"]
            for each in (run, *beneath)
            for _, data in self.events((each.tenant, each.id), Kind.MODEL_COMPLETED)
            if "copied_from" not in data
        )
        charged = run.spend.children == len(beneath) + detached and run.spend.usage.output_tokens >= tokens
        self.expect("spend_reaches_ancestors", charged, (key, run.spend))
        tags = {self._tag_of.get((each.tenant, each.id)) for each in (run, *beneath)}
        served = sum(self.served[tag] for tag in tags)
        self.expect(
            "nothing_charged_twice", run.spend.usage.output_tokens <= served, (key, run.spend, served)
        )
        if (budget := self._world.budgets.get(key)) and budget.children is not None:
            self.expect("budget_holds", len(beneath) + detached <= budget.children, key)

    def _detached(self, run):
        """How many detached children its tree has started. They start none themselves."""
        tree = [(each.tenant, each.id) for each in (run, *self._beneath(run))]
        started = [data for key in tree for _, data in self.events(key, Kind.CHILD_STARTED)]
        return sum("detached" in data and not {"copied_from", "recorded"} & data.keys() for data in started)

    def _is_spent(self, key):
        root, budget = self._tables.runs[key], self._world.budgets.get(key)
        if budget and budget.tokens:
            return root.spend.usage.input_tokens + root.spend.usage.output_tokens >= budget.tokens
        return budget and len(self._beneath(root)) + self._detached(root) >= budget.children

    def _accounted(self, key):
        """The attempts that the run knows to have happened, or shows as possible."""
        results = [data for _, data in self.events(key, Kind.TOOL_COMPLETED)]
        done = {data["result"] for data in results if data["tool"] in ONCE}
        self.expect("no_effect_lost", done <= set(self.effects.values()), (key, sorted(done)))
        stored = {data["result"] for data in results if data["tool"] == "put"}
        self.expect("no_effect_lost", stored <= self._stored, (key, sorted(stored)))
        warned = [data for _, data in self.events(key, Kind.TOOL_FAILED) if data.get("risk") == "possible"]
        doubts = [
            json.loads(each.data)
            for each in self._requests(key)
            if each.kind == "doubt" and not (each.outcome and _rules_out(json.loads(each.outcome)))
        ]
        return {(*key, data["key"], data.get("attempt")) for data in (*results, *warned, *doubts)}
