// What an opened step of a timeline shows. A field that is not listed here is only bookkeeping.
import { cost, moment, plural, textOf } from "../lib/format.js";
import { decisionInWords, momentOf } from "../lib/step-words.js";
import { causeOf } from "../lib/words.js";
import { labelled, valueView } from "./value.js";
import { badge, runLink } from "./widgets.js";

const isEmpty = (value) => value == null || value === "" || JSON.stringify(value) === "{}";

function callsIn({ blocks = [] }) {
  const calls = blocks.filter((block) => block.type === "tool_use");
  if (!calls.length) return null;
  return labelled(calls.map((each) => [each.name, valueView(each.arguments ?? each.raw)]));
}

function usageIn({ usage }) {
  if (!usage?.input_tokens && !usage?.output_tokens) return null;
  const read = plural(usage.input_tokens, "token");
  return `${read} in, ${usage.output_tokens.toLocaleString("en")} out · ${cost(usage.cost)}`;
}

const field = (name) => (data) => !isEmpty(data[name]) && valueView(data[name]);
const time = (name) => (data) => data[name] != null && momentOf(data[name]);

/** Each label, with a function of the step's data that gives what to show, if anything. */
const ROWS = {
  Input: field("input"),
  Caller: ({ caller }) => caller?.id,
  Metadata: field("metadata"),
  Call: field("call"),
  Asked: field("prompt"),
  Arguments: field("arguments"),
  Reply: ({ blocks = [], text }) => (textOf(blocks) || text) && valueView(textOf(blocks) || text),
  Calls: callsIn,
  Result: field("result"),
  Output: field("output"),
  Value: field("value"),
  Cause: ({ code }) => code && causeOf(code),
  Error: ({ type, message }) => type && valueView(message ? `${message} (${type})` : type),
  Message: ({ type, message }) => !type && message && valueView(message),
  "Raised at": ({ at }) => typeof at === "string" && at && valueView(at),
  Permission: ({ verdict, reason }) => verdict && [verdict, reason].filter(Boolean).join(": "),
  Reason: ({ verdict, reason }) => !verdict && reason && valueView(reason),
  Note: field("note"),
  Effect: ({ effect }) => effect && badge(effect),
  Attempt: ({ attempt }) => attempt > 1 && String(attempt),
  "Last progress": ({ progress }) => progress?.text,
  "Settled by": field("by"),
  For: field("to"),
  Until: time("until"),
  Expires: time("expires_at"),
  Used: usageIn,
  Rewind: ({ copied_from: kept, recorded }) =>
    (kept && "Kept from the original run") || (recorded && "Not repeated: the earlier result is used"),
  Run: ({ child, of }) => (child ?? of) && runLink(child ?? of),
};

export function stepDetails(step) {
  const { decision, data, kind } = step;
  // In a rewind's own event, `to` is a place in the log and no addressee.
  const shown = kind === "run.rewound" ? { of: data.of } : data;
  const rows = [
    ["Decision", decision && valueView(decisionInWords(step))],
    ["Decided", decision && moment(decision.at)],
    ...Object.entries(ROWS).map(([label, of]) => [label, of(shown)]),
    ["Began", moment(step.from)],
  ];
  return labelled(rows.filter(([, value]) => value));
}
