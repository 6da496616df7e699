// What a step of a timeline is called, and the one line that says what happened in it.
import { fieldsOf } from "./edits.js";
import { inline, moment, plural, textOf } from "./format.js";
import { capitalized, labelOf } from "./words.js";

/** An event's times are in seconds since 1970. */
export const momentOf = (seconds) => moment(seconds * 1000);

const joined = (parts, between) => parts.filter(Boolean).join(between);

/** What an approver changed, such as "cents from 1999 to 500". */
function editsOf({ data, decision }) {
  const shown = (value) => inline(value) || "nothing";
  return fieldsOf(data.arguments, decision.arguments)
    .filter(({ isEdited }) => isEdited)
    .map(({ name, value, was }) => `${name} from ${shown(was)} to ${shown(value)}`);
}

const DOUBTS = {
  done: "it happened",
  retry: "it may run again",
  failed: "it failed",
  unexecuted: "it did not happen",
};

/** Who decided what, such as "Denied by alice: Too much". */
export function decisionInWords(step) {
  const { outcome, by, answer, invalid, message, comment } = step.decision;
  // Why a call failed is stored as its error's message.
  const reason = step.decision.reason ?? (outcome === "failed" && message);
  const what = Object.hasOwn(DOUBTS, outcome)
    ? `${by ?? "Somebody"} said that ${DOUBTS[outcome]}`
    : joined([capitalized(labelOf(outcome)), by], " by ");
  const edits = editsOf(step).join(", ");
  return joined([joined([what, edits], ", who changed "), inline(answer), reason, comment, invalid], ": ");
}

function request(step) {
  const { kind, tool, prompt, to } = step.data;
  const note = step.decision
    ? decisionInWords(step)
    : joined([tool ?? prompt, `waits for ${to ?? "an owner"}`], " · ");
  return ["person", capitalized(kind), note];
}

function model({ data }) {
  const { blocks = [], left_out: leftOut = [] } = data;
  const calls = joined(blocks.map((block) => block.name), ", ");
  const omissions = leftOut.map((each) => `[${each.attachment} is left out: ${each.reason}.]`);
  const said = textOf(blocks) || (calls && `calls ${calls}`) || data.message || data.text;
  return ["model", data.model || "Model", joined([...omissions, said], " ")];
}

function tool({ data, state }) {
  const failure = state === "failed" || state === "retrying" ? data.message : "";
  // After a rewind, a bare "completed" would read as if the call had been made a second time.
  const reused = data.recorded && "Not repeated";
  return ["tool", data.tool, joined([reused, inline(data.arguments), failure], " · ")];
}

function child({ data, kind }) {
  if (kind === "child.signalled") return ["agents", "Signal sent", data.child];
  if (kind === "child.cancelling") return ["agents", "Child told to stop", data.child];
  return ["agents", data.tool ?? "Child", data.message ?? data.call ?? inline(data.result)];
}

function timer({ data }) {
  const until = data.until != null && `until ${momentOf(data.until)}`;
  return ["schedules", "Wait", joined([until, data.reason], ", as ")];
}

function signal({ data }) {
  return ["signal", joined(["Signal", data.name], " "), data.message ?? inline(data.value)];
}

/** The titles and notes of those other events that their kind and a plain field would not explain. */
const OTHERS = {
  "run.recovered": () => ["Run recovered", "Its worker was lost, and another took over"],
  "run.cancelling": ({ reason }) => ["Asked to stop", reason],
  "run.steered": ({ input }) => ["Message added", inline(input)],
  "run.rewound": () => ["Run rewound", "The steps above were kept from the original run"],
  "context.injected": ({ kept = [] }) => ["Context added", kept.join(", ")],
  "context.summarized": ({ message }) => ["Earlier messages summarized", message],
  "budget.warned": ({ message }) => ["Budget nearly spent", message],
  "topic.published": ({ topic, followers }) => [
    "Published",
    topic && `${topic}, to ${plural(followers, "follower")}`,
  ],
};

function other({ kind, data }) {
  if (OTHERS[kind]) return ["event", ...OTHERS[kind](data)];
  const note = inline(data.input ?? data.output ?? data.message ?? data.reason ?? data.value);
  return ["event", capitalized(kind.replace(".", " ")), note];
}

const FAMILIES = { request, model, tool, child, timer, signal };

/** The name of the step's icon, its title, and its note. */
export function describe(step) {
  const [family] = step.kind.split(".");
  const [symbol, title, note] = (FAMILIES[family] ?? other)(step);
  return { symbol, title, note: note ?? "" };
}
