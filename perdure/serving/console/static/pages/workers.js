import { items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { badge, empty, heading, table } from "../parts/widgets.js";

const COLUMNS = {
  Worker: ({ id }) => h("code", { title: id }, id),
  Status: () => badge("live"),
  Lease: ({ lease }) => duration(lease),
  Agents: ({ agents }) => h("span", { title: agents.join(", ") }, agents.join(", ")),
};

export function workers(page) {
  const body = h("div.card");
  watch(page, () => items("workers.list"), (found) => fill(body, found.length
    ? table(COLUMNS, found)
    : empty("workers", "No live workers", ["Runs wait until you start one with ", h("code", null, "perdure worker"), "."])));
  return [heading("Workers", "The processes that execute runs."), body];
}
