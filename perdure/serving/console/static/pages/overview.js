// How the agents are doing: first what needs a person, then how runs have ended, then the figures.
import { call, items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { cost, duration, number, percent, plural } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { RUN_STATUSES, causeOf } from "../lib/words.js";
import { chart } from "../parts/chart.js";
import { badge, heading, link, notice, select, tiles } from "../parts/widgets.js";

const SPANS = [
  ["3600", "Last hour"],
  ["86400", "Last 24 hours"],
  ["604800", "Last 7 days"],
  ["2592000", "Last 30 days"],
];

const FIGURES = {
  cost_per_run: ["Cost per run", cost],
  steps_per_run: ["Steps per run", number],
  context_size: ["Context size, in tokens", number],
  tool_error_rate: ["Tool errors", percent],
  policy_deny_rate: ["Denied by policy", percent],
  intervention_rate: ["Needed a person", percent],
  recovery_rate: ["Recovered after a crash", percent],
  time_to_recovery: ["Time to recovery", duration],
  evidence_completeness: ["Evidence complete", percent],
};

const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);
const whole = (count) => count.toLocaleString("en");

/** A figure that leads to its runs. It has a colour only if there is a `tone`. */
const alarm = (href, label, figure, tone, ...more) =>
  h(`div.card.padded.alarm.${tone || "calm"}`, null,
    h("a", { href }, h("span", null, label), " ", h("b.figure", null, figure)),
    more);

/** `counts` has the number of runs for each code, and `runsOf(filter)` gives the address of a list. */
const causes = (counts, status, runsOf) =>
  h("ul.causes", null, Object.entries(counts).map(([code, count]) =>
    h("li", null,
      h("a", { href: runsOf({ status, code }) }, h("span.text", null, causeOf(code)), " ", whole(count)))));

function waitingNow(now, runsOf) {
  const blocked = sum(now.blocked);
  const { oldest_open_request_age: request, oldest_queued_run_age: queued } = now;
  const remark = (words) => h("small.muted", null, words);
  return [
    alarm(runsOf({ status: "blocked" }), "Blocked", whole(blocked), blocked && "bad",
      blocked ? causes(now.blocked, "blocked", runsOf) : remark("No run is stuck.")),
    alarm(link("inbox"), "Oldest request", request == null ? "None" : duration(request),
      request != null && "warn",
      remark(request == null ? "Nobody is being asked." : "It waits for a decision in the inbox.")),
    alarm(runsOf({ status: "queued" }), "Waiting for a worker", whole(now.queue_depth),
      now.queue_depth && "warn",
      remark(queued == null ? "The queue is empty." : `The oldest has waited ${duration(queued)}.`)),
  ];
}

function failures(counts, runsOf) {
  const byCode = Object.fromEntries(counts.map(({ code, runs }) => [code, runs]));
  const failed = sum(byCode);
  return alarm(runsOf({ status: "failed" }), "Failed", whole(failed), failed && "bad",
    failed ? causes(byCode, "failed", runsOf) : h("small.muted", null, "None in this period."));
}

function figures(stats, runsOf) {
  const runs = chart(stats, "Runs started", (period) => period.runs, number);
  runs.classList.add("wide");
  const outcome = (status) =>
    h("a", { href: runsOf({ status }) },
      h("b.figure", null, whole(stats.outcomes[status])), " ", badge(status));
  return [
    stats.truncated && notice(`Below, only the newest ${plural(stats.runs, "run")} are counted.`, "warn"),
    h("h2", null, "Outcomes"),
    h("div.card.outcomes", null, RUN_STATUSES.map(outcome)),
    runs,
    h("h2", null, "Cost and quality"),
    h("small.muted", null, "A run or a tool call counts here once it has ended."),
    tiles({
      "Known cost": cost(stats.cost_per_run.total),
      "Model replies": number(stats.context_size.count),
      "Tool calls": number(stats.tool_error_rate.count),
      "Lost workers": number(stats.time_to_recovery.count),
    }),
    h("div.cards", null, Object.entries(FIGURES).map(([name, [title, format]]) =>
      chart(stats, title, (period) => period[name].value, format))),
  ];
}

function pauseNotice({ agent }) {
  const what = agent ? `The agent ${agent} is paused. ` : "Every agent is paused. ";
  return notice([what, h("a", { href: link("agents") }, "Go to Agents")], "warn");
}

export async function overview(page) {
  const { since = "86400", agent = "" } = page.query;
  // The figures count children, so their lists include them.
  const runsNow = (filter) => link("runs", { ...filter, agent, children: "yes" });
  const runsSince = (filter) => runsNow({ ...filter, since });
  const failed = h("div.contents", null, alarm(runsSince({ status: "failed" }), "Failed", "…"));
  const waiting = h("div.contents");
  const paused = h("div.contents");
  const body = h("div.stack");

  // What needs a person is counted from indexes. The figures take a reading of many events, so it is rare.
  const readNow = () => Promise.all([call("stats.get", { since: 0, agent }), items("pauses.list")]);
  watch(page, readNow, ([{ now }, pauses]) => {
    fill(waiting, now && waitingNow(now, runsNow));
    fill(paused, pauses.map(pauseNotice));
  }, 5000);
  const readFailures = () => items("stats.failures", { since, agent });
  watch(page, readFailures, (counts) => fill(failed, failures(counts, runsSince)), 5000);
  const readFigures = () => call("stats.get", { since, agent });
  watch(page, readFigures, (stats) => fill(body, figures(stats, runsSince)), 60_000);

  const names = (await items("agents.list")).map(({ name }) => [name, name]);
  return [
    heading("Overview", "How your agents are doing.",
      select("Agent", [["", "All agents"], ...names], agent, (value) => page.go({ agent: value })),
      select("Period", SPANS, since, (value) => page.go({ since: value }))),
    paused,
    h("h2", null, "Needs a person"),
    h("div.alarms", null, failed, waiting),
    body,
  ];
}
