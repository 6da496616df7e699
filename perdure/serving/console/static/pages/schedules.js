// The schedules, with how each last went.
import { call, items } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { cronInWords, inline } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { dialog } from "../parts/dialog.js";
import { action } from "../parts/feedback.js";
import { addSchedule, editSchedule } from "../parts/schedule-form.js";
import { table, twoLines } from "../parts/table.js";
import { badge, empty, heading, runLink, when } from "../parts/widgets.js";

/** How the names begin of the schedules that agents make for their own threads. */
const AGENTS_OWN = "~thread/";

const remove = (name) =>
  dialog({
    title: `Remove ${name}?`,
    body: h("p.muted", null, "It starts no more runs. Those that it has started go on."),
    verb: "Remove",
    submit: () => call("schedules.delete", { name }),
  });

function lastRun({ last_run_id: id, last_status: status, last_at: started }) {
  if (!status) return h("span.muted", null, id ? "Erased" : "None yet");
  return twoLines(runLink(id, badge(status)), when(started));
}

export function schedules(page) {
  const offer = (label, work, style) => action(label, () => work().then(refresh), style);
  const list = table("schedules", {
    Name: ({ name, caller }) => twoLines(h("b", { title: name }, name), `as ${caller}`),
    Starts: ({ agent, input }) => twoLines(agent, inline(input)),
    When: ({ cron, tz }) => twoLines(h("span", { title: cron }, cron ? cronInWords(cron) : "Once"), tz),
    Next: ({ next_at: next }) => (next ? when(next) : "Never"),
    "Last run": lastRun,
    Actions: (schedule) => h("div.row", null,
      !schedule.name.startsWith(AGENTS_OWN) && offer("Edit", () => editSchedule(schedule)),
      offer("Remove", () => remove(schedule.name), "danger")),
  }, ({ name }) => name);
  const none = empty("schedules", "No schedules", "Add one to start an agent or a workflow by the clock.");
  const refresh = watch(page, () => items("schedules.list"), (found) => list.show(found, none));
  return [
    heading("Schedules", "Runs that start by the clock.", offer("Add a schedule", addSchedule, "primary")),
    list.node,
  ];
}
