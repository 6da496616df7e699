// Turns a run's events into steps. The events of one effect make one step, and so do those of one request.
import { stateOfDecision, stateOfFailure } from "./words.js";

/** Replay needs these. They tell a reader nothing. */
const HIDDEN = new Set([
  "run.opened",
  "run.isolated",
  "run.ending",
  "request.announced",
  "child.resuming",
  "child.acknowledged",
  "child.messaging",
  "topic.publishing",
  "value.recorded",
  "message.copied",
]);

/** The state in which each kind of event leaves its step. Other kinds leave it without one. */
const STATE_AFTER = {
  "run.blocked": () => "blocked",
  "run.retrying": () => "retrying",
  "run.completed": () => "completed",
  "run.failed": () => "failed",
  "run.cancelled": () => "cancelled",
  "model.completed": () => "completed",
  "model.retrying": () => "retrying",
  "model.interrupted": () => "stopped",
  "output.rejected": () => "failed",
  "tool.started": () => "running",
  "tool.retrying": () => "retrying",
  "tool.completed": ({ by }) => (by ? "happened" : "completed"),
  "tool.failed": stateOfFailure,
  "child.started": ({ detached }) => (detached ? "started" : "running"),
  "child.completed": () => "completed",
  "child.failed": stateOfFailure,
  "request.opened": () => "waiting",
  "request.closed": stateOfDecision,
  "timer.started": ({ doubt, begun }) => (doubt && "unknown") || (begun ? "running" : "waiting"),
  "timer.fired": () => "completed",
  "timer.cancelled": () => "stopped",
  "signal.awaited": () => "waiting",
  "signal.received": () => "received",
  "signal.skipped": () => "skipped",
  "wait.expired": () => "expired",
  "wait.cancelled": () => "stopped",
};

const UNDER_WAY = new Set(["running", "waiting"]);

/** What a doubt's outcome says of the call that it is about. */
const CALL_AFTER_DOUBT = { done: "happened", failed: "failed", unexecuted: "unexecuted" };

function stepId({ kind, data, seq }) {
  if (kind.startsWith("request.")) return `request ${data.id}`;
  const standsAlone = data.key == null || /^(model|run|output)\./.test(kind) || kind === "signal.skipped";
  return standsAlone ? `event ${seq}` : `effect ${data.key}`;
}

class Steps {
  byId = new Map();
  /** The latest request of each effect, by the effect's key. */
  requests = new Map();

  add(event) {
    const { kind, data } = event;
    const at = Date.parse(event.at);
    const id = stepId(event);
    const request = this.requests.get(data.key);

    // These end the wait for a question, whose request is already a step.
    if (request && /^(question|wait)\./.test(kind)) {
      if ("value" in data) request.decision = { ...request.decision, answer: data.value };
      return;
    }
    if (kind === "request.closed") return this.decide(id, data, at);

    const step = this.byId.get(id) ?? this.open(id, event, at);
    if (kind === "tool.started") step.data = {}; // or an earlier attempt's error would stay
    // A call that pauses keeps its own `reason`, which is that of the policies' verdict.
    const isPause = kind === "timer.started" && step.kind !== kind;
    Object.assign(step.data, isPause ? { note: data.reason } : data);
    step.state = STATE_AFTER[kind]?.(data) ?? null;
    step.until = UNDER_WAY.has(step.state) || kind === "tool.retrying" ? null : at;
    step.last = kind;

    const effect = this.byId.get(`effect ${data.key}`);
    // A model call that has waited for its turn has no timer.fired.
    if (kind.startsWith("model.") && effect) Object.assign(effect, { state: "completed", until: step.from });
    if (kind === "request.opened") this.requests.set(data.key, step);
    if (data.kind === "doubt" && effect) Object.assign(effect, { state: "unknown", until: at });
    // A call that was refused has no tool.started, so only its request has the arguments.
    if (step === effect && request?.data.arguments) step.data.arguments ??= request.data.arguments;
  }

  open(id, { kind, data, seq }, at) {
    const step = { id, kind, seq, from: at - (data.seconds ?? 0) * 1000, data: {} };
    this.byId.set(id, step);
    return step;
  }

  decide(id, decision, at) {
    const request = this.byId.get(id);
    if (!request || request.decision) return;
    Object.assign(request, { decision: { ...decision, at }, state: stateOfDecision(decision), until: at });
    const call = request.data.kind === "doubt" && this.byId.get(`effect ${request.data.key}`);
    if (call?.state === "unknown") call.state = CALL_AFTER_DOUBT[decision.outcome] ?? "unknown";
  }
}

/**
 * The steps of one run, in order. Each has
 *   id, seq, kind   which step it is, and the number and kind of its first event
 *   last            the kind of its latest event
 *   state           a word for `badge`, or null
 *   from, until     in milliseconds; `until` is null while it is under way
 *   data            the fields of all its events
 *   decision        for a settled request: its outcome, by, at, and any reason, answer or edited arguments
 * `late` is `late_decisions` of `runs.inspect`: those that came after the run's end, and so are in no event.
 */
export function stepsOf(events, late = []) {
  const steps = new Steps();
  for (const event of events) {
    if (!HIDDEN.has(event.kind)) steps.add(event);
  }
  for (const decision of late) {
    // Once the run has ended nothing runs again, so "retry" only says that the call did not happen.
    const outcome = decision.outcome === "retry" ? "unexecuted" : decision.outcome;
    steps.decide(`request ${decision.id}`, { ...decision, outcome }, Date.parse(decision.at));
  }
  return [...steps.byId.values()];
}

/** The state of each call that a model made in the run, by the `call_id` that its messages have. */
export function statesOfCalls(events, late = []) {
  const calls = stepsOf(events, late).filter((step) => step.data.call_id);
  return new Map(calls.map((step) => [step.data.call_id, step.state]));
}
