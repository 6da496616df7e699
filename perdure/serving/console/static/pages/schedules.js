import { call, items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { watch } from "../lib/watch.js";
import { confirmed } from "../parts/dialog.js";
import { action } from "../parts/feedback.js";
import { empty, heading, runLink, table, when } from "../parts/widgets.js";

export function schedules(page) {
  const body = h("div.card");
  async function remove(name) {
    if (!(await confirmed(`Remove ${name}?`, "It starts no more runs. Those that it has started go on.", "Remove"))) return;
    await call("schedules.delete", { name });
    await refresh();
  }
  const columns = {
    Name: ({ name }) => name,
    Agent: ({ agent }) => agent,
    When: ({ cron, tz }) => (cron ? [h("code", null, cron), h("span.muted", null, ` ${tz}`)] : "Once"),
    Next: ({ next_at: next }) => (next ? when(next) : "Never"),
    "Last run": ({ last_run_id: id }) => (id ? runLink(id, "View") : "None yet"),
    Actions: ({ name }) => action("Remove", () => remove(name), "danger"),
  };
  const refresh = watch(page, () => items("schedules.list"), (found) => fill(body, found.length
    ? table(columns, found)
    : empty("schedules", "No schedules", ["Add one with ", h("code", null, "rt.schedule"), "."])));
  return [heading("Schedules", "Runs that start by the clock."), body];
}
