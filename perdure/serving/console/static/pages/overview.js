import { call, items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { cost, duration, number, percent } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { chart } from "../parts/chart.js";
import { heading, notice, select, tiles } from "../parts/widgets.js";

const SPANS = [["3600", "Last hour"], ["86400", "Last 24 hours"], ["604800", "Last 7 days"], ["2592000", "Last 30 days"]];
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

function figures(stats) {
  const runs = chart(stats, "Runs started", (period) => period.runs, number);
  runs.classList.add("wide");
  return [
    stats.truncated && notice("There are too many runs to count them all. The oldest are left out.", "warn"),
    tiles({
      "Known cost": cost(stats.cost_per_run.total),
      "Model replies": number(stats.context_size.count),
      "Tool calls": number(stats.tool_error_rate.count),
      "Lost workers": number(stats.time_to_recovery.count),
    }),
    runs,
    h("div.cards", null, Object.entries(FIGURES).map(([name, [title, format]]) =>
      chart(stats, title, (period) => period[name].value, format))),
  ];
}

export async function overview(page) {
  const { since = "86400", agent = "" } = page.query;
  const body = h("div.stack");
  // A reading of the stats goes through many events, so it is repeated rarely.
  watch(page, () => call("stats.get", { since, agent }), (stats) => fill(body, figures(stats)), 60000);
  const names = (await items("agents.list")).map(({ name }) => [name, name]);
  return [
    heading("Overview", "How your agents are doing.",
      select("Agent", [["", "All agents"], ...names], agent, (value) => page.go({ agent: value })),
      select("Period", SPANS, since, (value) => page.go({ since: value }))),
    body,
  ];
}
