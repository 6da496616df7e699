// A run's timeline: a row for each step, with a bar for when it happened, which opens to its details.
import { fill, h, keyed } from "../lib/dom.js";
import { cost, duration, percent, plural, tokens } from "../lib/format.js";
import { describe } from "../lib/step-words.js";
import { toneOf } from "../lib/words.js";
import { icon } from "./icons.js";
import { stepDetails } from "./step-details.js";
import { badge, select } from "./widgets.js";

/** A long timeline has its first rows, and its last, where trouble usually is. More come on request. */
const HEAD = 100;
const TAIL = 50;
const MORE = 200;
const NOTE_LENGTH = 200;

const TROUBLE = ["failed", "unknown", "denied", "stopped", "blocked", "expired", "retrying"];
const VIEWS = {
  "All steps": () => true,
  Trouble: ({ state }) => TROUBLE.includes(state),
  "Under way": ({ until }) => until === null,
  Decisions: ({ kind }) => kind === "request.opened",
};

function measure({ kind, state, data }) {
  if (kind === "model.completed" && data.usage) {
    return `${tokens(data.usage)} tokens · ${cost(data.usage.cost)}`;
  }
  return state && badge(state);
}

function progressView({ text, fraction }) {
  const bar = fraction != null && h("progress", { value: fraction, "aria-label": "Progress" });
  const words = [fraction != null && percent(fraction), text].filter(Boolean).join(" · ");
  return [bar, h("span.muted.clip", null, words)];
}

function summaryOf(step) {
  const { symbol, title, note } = describe(step);
  const words = step.progress
    ? progressView(step.progress)
    : h("span.muted.clip", { dir: "auto" }, note.slice(0, NOTE_LENGTH));
  return [
    h("span.name", null, icon(symbol), h("b", null, title), words),
    h("small", null, measure(step)),
    h("span.track", null, h("i", { class: step.until === null && "open" })),
    h("small.took"),
  ];
}

/** `offersOf(step)` gives the buttons of an opened step. */
export function timeline(offersOf) {
  const list = h("div");
  const count = h("span.muted");
  let steps = [];
  let view = "All steps";
  let head = HEAD;

  function drawDetails(node) {
    if (!node.open) return;
    const offers = offersOf(node.step).filter(Boolean);
    // Drawing again would lose a selection of text, and the place in a long result.
    const drawn = JSON.stringify([node.step.data, node.step.decision, offers.length]);
    if (drawn === node.detailsDrawn) return;
    node.detailsDrawn = drawn;
    fill(node.lastChild, stepDetails(node.step), offers.length > 0 && h("div.row", null, offers));
  }

  /** A row keeps its element when its step moves on, so that it stays open and keeps the focus. */
  function drawStep(node, step, span) {
    const drawn = JSON.stringify([step.last, step.state, step.until, step.decision, step.progress]);
    if (drawn !== node.drawn) fill(node.firstChild, summaryOf(step));
    node.drawn = drawn;
    node.step = step;
    node.className = `step ${step.kind === "model.completed" ? "busy" : toneOf(step.state)}`;
    const length = (step.until ?? span.now) - step.from;
    node.style.setProperty("--from", `${(100 * (step.from - span.first)) / span.length}%`);
    node.style.setProperty("--length", `${(100 * length) / span.length}%`);
    fill(node.querySelector(".took"), !step.kind.startsWith("run.") && duration(length / 1000));
    drawDetails(node);
  }

  function newRow(step) {
    const attributes = { "--depth": step.depth, ontoggle: () => drawDetails(node) };
    const node = h("details", attributes, h("summary"), h("div.detail.stack"));
    return node;
  }

  function newGap() {
    function onclick() {
      head += MORE;
      draw();
    }
    return h("div.gap.row", null, h("span.muted"), h("button", { type: "button", onclick }, "Show more"));
  }

  function draw() {
    const now = Date.now();
    const first = steps.reduce((least, step) => Math.min(least, step.from), Infinity);
    const length = steps.reduce((most, step) => Math.max(most, (step.until ?? now) - first), 1);
    const wanted = steps.filter(VIEWS[view]);
    const hidden = wanted.length - head - TAIL;
    const rows = hidden > 0 ? [...wanted.slice(0, head), { id: "gap" }, ...wanted.slice(-TAIL)] : wanted;
    function update(node, row) {
      if (row.id === "gap") fill(node.firstChild, `${plural(hidden, "more step")} here`);
      else drawStep(node, row, { now, first, length });
      return node;
    }
    const create = (row) => update(row.id === "gap" ? newGap() : newRow(row), row);
    keyed(list, rows, (row) => row.id, create, update);
    fill(count, plural(wanted.length, "step"));
  }

  const chooser = select("Steps", Object.keys(VIEWS).map((name) => [name, name]), view, (chosen) => {
    view = chosen;
    draw();
  });
  const top = h("div.row", null, h("h2", null, "Timeline"), count, h("span.push", null, chooser));

  function show(latest) {
    steps = latest;
    draw();
  }

  return { node: h("section.card.timeline", null, top, list), show };
}
