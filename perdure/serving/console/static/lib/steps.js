// Turns a run's events into the steps of its timeline. The events of one effect make one step.
import { text, textOf } from "./format.js";

const HIDDEN = new Set([
  "run.opened", "run.isolated", "run.ending",
  "request.announced", "child.resuming", "child.acknowledged", "value.recorded", "message.copied",
  "child.messaging",
  "topic.publishing",
]);
const OPENS = new Set(["tool.started", "child.started", "request.opened", "timer.started", "signal.awaited"]);
const SYMBOLS = { model: "model", tool: "tool", child: "agents", request: "person", timer: "schedules" };

function describe({ kind, data }) {
  const [family, what] = kind.split(".");
  const base = { symbol: SYMBOLS[family] ?? "event", title: `${family[0].toUpperCase()}${family.slice(1)} ${what}` };
  if (kind === "model.completed") {
    const { blocks = [] } = data;
    const calls = blocks.map((block) => block.name).filter(Boolean).join(", ");
    const leftOut = (data.left_out ?? []).map((each) => `[${each.attachment} is left out: ${each.reason}.] `).join("");
    return { ...base, title: data.model || "Model", note: leftOut + (textOf(blocks) || (calls && `calls ${calls}`)) };
  }
  if (family === "request") return { ...base, title: `${data.kind[0].toUpperCase()}${data.kind.slice(1)}`, note: data.tool ?? data.prompt };
  if (family === "tool" || family === "child") return { ...base, title: data.tool ?? base.title };
  return { ...base, note: text(data.input ?? data.output ?? data.message ?? data.reason ?? data.name ?? "") };
}

function effectOf({ kind, data, seq }) {
  if (kind.startsWith("request.")) return `request ${data.id}`;
  const key = data.key ?? data.child;
  return key == null || /^(model|question|run)\./.test(kind) ? `event ${seq}` : `effect ${key}`;
}

function statusAfter({ kind, data }) {
  if (kind === "request.closed") return data.outcome;
  if (OPENS.has(kind)) return /^(tool|child)\./.test(kind) ? "running" : "waiting";
  return kind.split(".")[1];
}

export function stepsOf(events) {
  const steps = new Map();
  for (const event of events.filter(({ kind }) => !HIDDEN.has(kind))) {
    const { kind, data } = event;
    const at = Date.parse(event.at);
    const id = effectOf(event);
    if (kind === "request.closed" && !steps.has(id)) continue;
    if (!steps.has(id)) steps.set(id, { id, ...describe(event), from: at - (data.seconds ?? 0) * 1000, data: {} });
    const step = steps.get(id);
    Object.assign(step.data, data);
    const alone = id.startsWith("event ");
    step.status = alone ? kind.split(".")[1] : statusAfter(event);
    step.until = !alone && (OPENS.has(kind) || kind === "tool.retrying") ? null : at;
    // A model call that has waited for its turn has no timer.fired.
    const held = kind.startsWith("model.") && steps.get(`effect ${data.key}`);
    if (held) Object.assign(held, { status: "fired", until: step.from });
    const doubted = data.kind === "doubt" && steps.get(`effect ${data.key}`);
    if (doubted) Object.assign(doubted, { status: "doubt", until: at });
  }
  return [...steps.values()];
}
