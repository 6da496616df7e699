import { fill, h, keyed } from "../lib/dom.js";
import { cost, duration, tokens } from "../lib/format.js";
import { stepsOf } from "../lib/steps.js";
import { icon } from "./icons.js";
import { badge, fields, runLink, toneOf } from "./widgets.js";

function flatten(logs, id, depth = 0) {
  return stepsOf(logs.get(id) ?? []).flatMap((step) => [
    { ...step, id: `${id} ${step.id}`, depth },
    ...(step.symbol === "agents" && !step.data.detached ? flatten(logs, step.data.child, depth + 1) : []),
  ]);
}

function measure({ symbol, status, data }) {
  if (data.usage && status === "completed") return `${tokens(data.usage)} tokens · ${cost(data.usage.cost)}`;
  return symbol !== "event" && badge(status);
}

function row(step) {
  const { data, symbol, status } = step;
  const detail = h("div.detail.stack");
  const open = () => fill(detail, data.child && runLink(data.child, "View this run"), fields(data));
  const tone = { model: "busy", person: "warn" }[status === "completed" || symbol === "person" ? symbol : ""] ?? toneOf(status);
  return h(`details.step.${tone}`, { "--depth": step.depth, ontoggle: open },
    h("summary", null,
      h("span.name", null, icon(symbol), h("b", null, step.title),
        data.verdict && symbol !== "person" && h("span", { title: data.reason }, badge(data.verdict)),
        h("span.muted.clip", null, step.note?.slice(0, 200))),
      h("small", null, measure(step)),
      h("span.track", null, h("i", { class: step.until == null && "open" })),
      h("small.took")),
    detail);
}

/** Draws the run `id` and its children into `list`. `logs` maps each run's id to its events. */
export function drawTimeline(list, logs, id) {
  const steps = flatten(logs, id);
  const end = (step) => step.until ?? Date.now();
  const first = steps.reduce((least, step) => Math.min(least, step.from), Infinity);
  const whole = steps.reduce((most, step) => Math.max(most, end(step) - first), 1);
  keyed(list, steps, (step) => `${step.id} ${step.status}`, row);
  steps.forEach((step, index) => {
    const node = list.children[index];
    const length = end(step) - step.from;
    node.style.setProperty("--from", `${(100 * (step.from - first)) / whole}%`);
    node.style.setProperty("--length", `${(100 * length) / whole}%`);
    fill(node.querySelector(".took"), step.symbol !== "event" && duration(length / 1000));
  });
}
