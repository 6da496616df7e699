// The decisions that can be made about a call, and what each sends. A card's buttons and bulk both use them.
import { call, parseJson } from "../../lib/api.js";

/** A result is text, unless it is a JSON list or object. The worker converts it to the tool's type. */
function resultFrom(note) {
  if (!/^[[{]/.test(note)) return note || undefined;
  try {
    return parseJson(note);
  } catch {
    return note;
  }
}

// Each is given the request's `id`, the arguments that were `seen`, the person's `edits` and their `note`.
const SENDERS = {
  approved: ({ id, seen, edits, note }) =>
    call("requests.approve", { id, seen, arguments: edits, reason: note }),
  denied: ({ id, seen, note }) => call("requests.deny", { id, seen, reason: note }),
  done: ({ id, seen, note }) =>
    call("requests.resolve", { id, seen, outcome: "done", result: resultFrom(note) }),
  failed: ({ id, seen, note }) =>
    call("requests.resolve", { id, seen, outcome: "failed", result: note || undefined }),
  retry: ({ id, seen, note }) => call("requests.resolve", { id, seen, outcome: "retry", reason: note }),
};

export const send = (outcome, draft) => SENDERS[outcome](draft);

/** The decisions that a request allows. A question has none of these, as it needs its own answer. */
export function decisionsFor({ kind, run_ended: hasEnded }) {
  if (kind === "question") return [];
  if (kind === "approval") {
    return [
      { outcome: "approved", label: "Approve", style: "primary" },
      { outcome: "denied", label: "Deny", style: "danger" },
    ];
  }
  return [
    { outcome: "done", label: "It happened", noteIsResult: true },
    { outcome: "failed", label: "It failed" },
    // A run that has ended runs nothing, so that is not offered.
    { outcome: "retry", label: hasEnded ? "It did not happen" : "Run it again" },
  ];
}
