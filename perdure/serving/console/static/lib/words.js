// The one mapping from statuses, outcomes and events to the words and colours that every page shows.
//
// Four endings of a call look alike in the log and mean different things to an operator:
//   unknown  it may or may not have happened
//   denied   a person or a policy refused it, so it never ran
//   stopped  the run was cancelled, or stopped waiting for it
//   failed   it ran, and reported an error

/** Each state's label and tone. A tone is a CSS class, which sets `--tone`. */
const STATES = {
  // A run's statuses.
  queued: ["queued", "plain"],
  running: ["running", "busy"],
  waiting: ["waiting", "warn"],
  blocked: ["blocked", "bad"],
  completed: ["completed", "good"],
  failed: ["failed", "bad"],
  cancelled: ["cancelled", "plain"],

  // A step's other states.
  unknown: ["outcome unknown", "doubt"],
  happened: ["happened", "good"],
  unexecuted: ["did not happen", "plain"],
  denied: ["denied", "warn"],
  stopped: ["stopped", "plain"],
  retrying: ["retrying", "warn"],
  expired: ["expired", "warn"],
  received: ["received", "good"],
  skipped: ["skipped", "warn"],
  started: ["started", "plain"],

  // The kinds of request, and how they end.
  approval: ["approval", "warn"],
  question: ["question", "busy"],
  doubt: ["outcome unknown", "doubt"],
  approved: ["approved", "good"],
  answered: ["answered", "good"],
  withdrawn: ["withdrawn", "plain"],
  refused: ["did not count", "warn"],
  done: ["happened", "good"],
  retry: ["may run again", "plain"],

  // Agents, tools and workers.
  healthy: ["healthy", "good"],
  unhealthy: ["unhealthy", "bad"],
  paused: ["paused", "warn"],
  unserved: ["no worker", "warn"],
  live: ["live", "good"],
  read: ["reads only", "plain"],
  idempotent: ["safe to repeat", "plain"],
  once: ["runs once", "plain"],
  gated: ["needs approval", "warn"],
  conditional: ["may need approval", "warn"],
};

export const RUN_STATUSES = ["queued", "running", "waiting", "blocked", "completed", "failed", "cancelled"];

export const labelOf = (state) => (Object.hasOwn(STATES, state) ? STATES[state][0] : state);
export const toneOf = (state) => (Object.hasOwn(STATES, state) ? STATES[state][1] : "plain");
export const ended = ({ status }) => ["completed", "failed", "cancelled"].includes(status);

/** The state of a call, given the data of its `tool.failed` or `child.failed`. */
export function stateOfFailure({ type, verdict, closed }) {
  if (type === "OutcomeUnknown") return "unknown";
  if (verdict === "denied") return "denied";
  if (closed && (type === "Interrupted" || type === "NotExecuted")) return "stopped";
  return "failed";
}

/** The state of a request, given the data of its `request.closed`. */
export const stateOfDecision = ({ outcome, invalid }) => (invalid ? "refused" : outcome);

/** The code of a failure or a block, as words: "rate_limited" is "Rate limited". */
export function causeOf(code) {
  if (code === "doubt") return "Outcome unknown";
  if (code === "error") return "Error in the code";
  return capitalized((code || "other").replaceAll("_", " "));
}

export const capitalized = (words) => words.charAt(0).toUpperCase() + words.slice(1);
