import { call, items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { cost, tokens } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { action } from "../parts/feedback.js";
import { badge, empty, heading, runLink, select, table, when } from "../parts/widgets.js";

const PAGE = 50;
const STATUSES = ["queued", "running", "waiting", "blocked", "completed", "failed", "cancelled"];
const COLUMNS = {
  Run: (run) => h("span.mono", { title: run.id }, runLink(run.id)),
  Agent: (run) => run.agent,
  Status: (run) => h("span", { title: run.reason }, badge(run.status)),
  Tokens: (run) => tokens(run.usage),
  Cost: (run) => cost(run.usage.cost),
  Started: (run) => when(run.created_at),
};

export async function runs(page) {
  const { status = "", agent = "", thread = "", after } = page.query;
  const body = h("div.stack");
  const filter = (name) => (value) => page.go({ [name]: value, after: "" });
  const options = (all, names) => [["", all], ...names.map((name) => [name, name])];
  watch(page, () => call("runs.list", { status, agent, thread, after, limit: PAGE }), ({ items: found, next }) => fill(body,
    h("div.card", null, found.length
      ? table(COLUMNS, found)
      : empty("runs", "No runs here", "Change the filters, or start a run in Chat.")),
    h("div.row", null,
      after && action("Newest", () => page.go({ after: "" })),
      next && action("Older", () => page.go({ after: next })))));
  const agents = (await items("agents.list")).map(({ name }) => name);
  return [
    heading("Runs", "Everything that your agents have done, newest first.",
      select("Status", options("Any status", STATUSES), status, filter("status")),
      select("Agent", options("All agents", agents), agent, filter("agent")),
      h("input", {
        type: "search", placeholder: "Thread", "aria-label": "Thread", value: thread,
        onchange: (event) => filter("thread")(event.target.value.trim()),
      })),
    body,
  ];
}
