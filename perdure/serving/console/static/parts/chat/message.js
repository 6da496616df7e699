// The rows of a conversation: what people wrote, the agent's replies and calls, and how each run ended.
import { fill, h, keyed } from "../../lib/dom.js";
import { cost, text, textOf, tokens, waitInWords } from "../../lib/format.js";
import { markdown } from "../../lib/markdown.js";
import { ended, stateOfFailure } from "../../lib/words.js";
import { icon } from "../icons.js";
import { valueView } from "../value.js";
import { badge, runLink, when } from "../widgets.js";
import { attachments } from "./attachments.js";

/** A user may have the same id as an owner, and is still somebody else. */
const isMe = (writer, me) => writer.id === me.caller && writer.trust === me.trust;

export function nameOf(writer, me) {
  if (isMe(writer, me)) return "You";
  return writer.trust === "owner" && writer.id !== "owner" ? `${writer.id} (owner)` : writer.id;
}

function written(message, { me, place }) {
  const { writer, at } = message;
  // The runtime also tells the model things, as when a budget is nearly spent.
  if (!writer) return h("p.told.text.muted", null, `Told to the agent: ${message.text}`);
  return h(isMe(writer, me) ? "div.written.mine" : "div.written", null,
    h("small.muted", null, h("b", null, nameOf(writer, me)), " ", when(at)),
    message.text && h("p.said.text", { dir: "auto" }, message.text),
    attachments(place, message));
}

function reply(message, { known, place }) {
  return h("div.stack", null,
    message.text && markdown(known.markdown.get(message.text)),
    attachments(place, message),
    message.interrupted && h("p.muted", null, "Stopped part-way."));
}

/** Only owners are given a call's arguments and result. */
function callContent({ name, use, result, state }) {
  const given = use?.arguments && Object.keys(use.arguments).length > 0 && valueView(use.arguments);
  const outcome = result && textOf(result.content ?? []);
  const detail = [given, use?.raw && h("pre", { tabindex: 0 }, text(use.raw))];
  if (outcome) detail.push(h("pre", { tabindex: 0 }, outcome));
  return {
    summary: [icon("tool"), h("span.clip", null, name), state && badge(state)],
    detail: detail.some(Boolean) ? detail : h("p.muted", null, "There is no more to show."),
  };
}

function ending({ id, status, reason, usage }) {
  const spent = usage.input_tokens + usage.output_tokens > 0;
  const why = ended({ status }) || !reason ? reason : waitInWords(reason);
  return [
    status !== "completed" && badge(status),
    status !== "completed" && why && h("span.text", null, why),
    h("small", null, runLink(id, "Timeline"), spent && ` · ${tokens(usage)} tokens · ${cost(usage.cost)}`),
  ];
}

const ROWS = {
  written: { make: (row, context) => written(row.message, context) },
  reply: { make: (row, context) => reply(row.message, context) },
  // These two are changed in place, so that a call that has been opened stays open.
  call: {
    make: () => h("details.used", null, h("summary"), h("div.stack")),
    update(node, row) {
      const { summary, detail } = callContent(row);
      fill(node.firstChild, summary);
      fill(node.lastChild, detail);
    },
  },
  ending: {
    make: () => h("div.run-line.row.muted"),
    update: (node, { run }) => fill(node, ending(run)),
  },
};

/** A call and its result share a row. A result whose call is on an earlier page has the row to itself. */
function rowsOf({ known, late, current }) {
  const rows = new Map();
  const add = (kind, id, row) => rows.set(`${kind} ${id}`, { ...rows.get(`${kind} ${id}`), kind, ...row });
  known.messages.forEach((message, index) => {
    const { id, role, blocks, failure, run_id: runId } = message;
    if (role === "user") add("written", id, { message });
    if (role === "assistant" && (message.text || message.attachments.length)) {
      add("reply", `${id} ${message.interrupted}`, { message });
    }
    for (const block of blocks) {
      if (block.type === "tool_use") add("call", block.id, { name: block.name, use: block });
      if (block.type !== "tool_result") continue;
      const state = failure ? late[block.call_id] ?? stateOfFailure(failure) : "completed";
      add("call", block.call_id, { name: block.name, result: block, state });
    }
    const run = current?.id === runId ? current : known.runs.get(runId);
    const isLastOfRun = known.messages[index + 1]?.run_id !== runId;
    if (isLastOfRun && run && ended(run)) add("ending", runId, { run });
  });
  return [...rows];
}

function update(node, row) {
  const { update: redraw } = ROWS[row.kind];
  const content = redraw && JSON.stringify(row);
  if (redraw && content !== node.content) redraw(node, row);
  node.content = content;
  return node;
}

export function showMessages(log, context) {
  const make = ([, row]) => update(ROWS[row.kind].make(row, context), row);
  keyed(log, rowsOf(context), ([key]) => key, make, (node, [, row]) => update(node, row));
}

/** How the run that holds the thread stands. Its cards say what it waits for, if it has any. */
export function showCurrent(node, run) {
  node.hidden = !run;
  if (!run) return;
  const { id, status, usage } = run;
  update(node, { kind: "ending", run: { id, status, usage, reason: run.requests.length ? "" : run.reason } });
}
