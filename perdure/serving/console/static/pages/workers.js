// The live workers, and the agents that each has.
import { items } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { table } from "../parts/table.js";
import { badge, empty, heading } from "../parts/widgets.js";

const COLUMNS = {
  Worker: ({ id }) => h("code.text", null, id),
  Status: () => badge("live"),
  Lease: ({ lease }) => duration(lease),
  Agents: ({ agents }) => h("span.text", null, agents.join(", ")),
};

export function workers(page) {
  const list = table("workers", COLUMNS, ({ id }) => id);
  const hint = ["Runs wait until you start one with ", h("code", null, "perdure worker"), "."];
  const none = empty("workers", "No live workers", hint);
  watch(page, () => items("workers.list"), (found) => list.show(found, none));
  return [heading("Workers", "The processes that execute runs."), list.node];
}
