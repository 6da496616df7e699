// One run: how it stands, what it waits for, what can be done with it, and its timeline.
import { call, isProvisional, stream } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { cost, duration, tokens, waitInWords } from "../lib/format.js";
import { markdown, parse } from "../lib/markdown.js";
import { RunTree } from "../lib/run-tree.js";
import { describe } from "../lib/step-words.js";
import { batched, watch } from "../lib/watch.js";
import { causeOf, ended, toneOf } from "../lib/words.js";
import { action } from "../parts/feedback.js";
import { showPrompt } from "../parts/prompt.js";
import { requestList } from "../parts/requests.js";
import { cancel, rewind, saveAsTestCase, sendSignal } from "../parts/run-actions.js";
import { timeline } from "../parts/timeline.js";
import { labelled, valueView } from "../parts/value.js";
import { badge, heading, link, notice, runLink, when } from "../parts/widgets.js";

function isAgent({ kind }, steps) {
  const callsModel = steps.some((step) => !step.depth && step.kind.startsWith("model."));
  return kind ? kind === "agent" : callsModel;
}

/** A workflow has no conversation: a message to its thread would start it again. */
const isChat = (run, steps) => !run.parent && isAgent(run, steps);

function header(run, tree, steps, then) {
  const { id, agent, thread } = run;
  const awaited = steps.filter((step) => !step.depth && step.last === "signal.awaited" && step.data.name);
  const signals = new Map(run.can_signal ? awaited.map(({ data }) => [data.name, data]) : []);
  return heading([agent, " ", badge(run.status)],
    [h("span.mono.text", null, id), " · started ", when(run.created_at)],
    [...signals].map(([name, data]) => action(`Send ${name}`, then(() => sendSignal(tree, data)), "primary")),
    run.can_resume && action("Resume", then(() => call("runs.resume", { id })), "primary"),
    isChat(run, steps) && h("a.button", { href: link("chat", { agent, thread }) }, "Open the thread"),
    run.can_record && action("Save as a test case", () => saveAsTestCase(id)),
    run.can_cancel && action("Cancel", then(() => cancel(id)), "danger"));
}

/** Why the run has failed or does not move. Open requests say that by themselves. */
function why(run) {
  const { status, reason, code, requests, why_no_resume: objection } = run;
  if (!reason || (requests.length && !ended(run))) return null;
  const lead = { failed: causeOf(code), blocked: causeOf(code), cancelled: "Cancelled" }[status];
  return notice([
    lead ? [h("b", null, `${lead}: `), reason] : `It waits ${waitInWords(reason)}`,
    run.blocked_child && ["\n", runLink(run.blocked_child, "View the blocked run")],
    objection && `\nIt cannot be resumed. ${objection}`,
  ], toneOf(status));
}

/** `reply` is the output as Markdown's nodes, if a model wrote it. */
function facts(run, steps, reply) {
  const { usage, thread, caller, parent, metadata, rewinds, rewound_from: original } = run;
  const end = ended(run) ? Date.parse(run.updated_at) : Date.now();
  const cached = usage.cache_read_tokens && `${tokens({ input_tokens: usage.cache_read_tokens })} from cache`;
  const input = steps[0]?.data.input;
  const runsWith = (filter, label) => h("a.text", { href: link("runs", filter) }, label);
  const content = [
    ["Input", input != null && valueView(input)],
    ["Output", reply ? markdown(reply) : run.output != null && valueView(run.output)],
    ["Metadata", Object.keys(metadata ?? {}).length > 0 && valueView(metadata)],
    ["Thread", runsWith({ q: thread, children: parent ? "yes" : "" }, thread)],
    ["Child of", parent && runLink(parent)],
    ["Rewound from", original && runLink(original)],
    ["Rewound as", rewinds.length > 0 && rewinds.map((each) => h("div", null, runLink(each)))],
  ];
  const figures = [
    ["Caller", caller],
    ["Duration", duration((end - Date.parse(run.created_at)) / 1000)],
    ["Tokens", [tokens(usage), cached].filter(Boolean).join(", ")],
    ["Cost", cost(usage.cost)],
  ];
  const shown = (rows) => labelled(rows.filter(([, value]) => value));
  return h("section.card.padded.run-facts", { "aria-label": "About this run" },
    shown(content),
    shown(figures));
}

/**
 * Follows the run's stream while it is unfinished, for its tools' progress and to hear of events at once.
 * A large tree is only polled, as its stream would bring the events of every child.
 */
function streaming(page, tree, onEvent) {
  let open = null;
  async function follow(signal) {
    for await (const event of stream(tree.id, signal)) onEvent(event);
  }
  return function keepUp(run) {
    if (ended(run) || tree.isLarge) {
      open?.abort();
      open = null;
    } else if (!open) {
      open = new AbortController();
      follow(AbortSignal.any([page.signal, open.signal])).catch(page.report);
    }
  };
}

export function run(page) {
  const { id } = page.query;
  const tree = new RunTree(id);
  /** The latest report of each running tool, by its run and key. */
  const progress = new Map();
  let state;
  let reply;

  const top = h("div.stack");
  const about = h("div");
  const requests = requestList({ changed: () => refresh(), viewed: id });
  const steps = timeline((step) => [
    page.me.trust === "owner" && step.kind === "model.completed" &&
      action("Show the prompt", () => showPrompt(step.run, step.data.step)),
    state.can_rewind && !step.depth && (step.seq === 1 || !step.kind.startsWith("run.")) &&
      action("Rewind to here", () => rewind(id, step.seq, describe(step).title)),
  ]);
  steps.node.hidden = true;

  function drawSteps() {
    const reportOf = (step) => step.state === "running" && progress.get(`${step.run} ${step.data.key}`);
    steps.show(tree.steps().map((step) => ({ ...step, progress: reportOf(step) })));
    steps.node.hidden = false;
  }

  const drawStepsSoon = batched(drawSteps, 100);
  const refreshSoon = batched(() => refresh(), 100);
  const keepUp = streaming(page, tree, ({ run_id: source, kind, data }) => {
    if (kind === "tool.progress") {
      progress.set(`${source} ${data.key}`, data);
      drawStepsSoon();
    } else if (!isProvisional(kind)) {
      if (kind === "tool.started") progress.delete(`${source} ${data.key}`);
      refreshSoon();
    }
  });

  // The state and the logs are one read, so the header never moves on without the timeline.
  async function load() {
    const latest = await tree.read();
    const { output } = latest.run;
    const isReply = output && typeof output === "string" && isAgent(latest.run, tree.steps());
    if (isReply) reply ??= (await parse([output])).get(output);
    return latest;
  }

  const refresh = watch(page, load, (latest) => {
    state = latest.run;
    const all = tree.steps();
    const thenRefresh = (work) => () => work().then(refresh);
    fill(top, header(state, tree, all, thenRefresh), why(state));
    requests.show(state.requests);
    fill(about, facts(state, all, reply));
    drawSteps();
    keepUp(state);
    page.recount();
  });

  return [top, requests.node, about, steps.node];
}
