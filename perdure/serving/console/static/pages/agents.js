import { items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { badge, empty, heading, link, notice } from "../parts/widgets.js";

const tool = ({ name, effect, description }) =>
  h("li", null,
    h("div.row", null, h("code.text", null, name), effect && h("span.push", null, badge(effect))),
    h("p.muted.clip", { title: description }, description));

function card({ name, kind, description, tools = [], models = [], health = {}, workers }) {
  const augments = Object.entries(health);
  const status = workers === 0 ? "no worker" : augments.every(([, { ok }]) => ok) ? "healthy" : "unhealthy";
  return h("section.card.padded.stack", null,
    h("div", null,
      h("div.row", null, h("h2", null, name), workers != null && h("span.push", null, badge(status))),
      h("small.muted", null, [kind, ...models, workers > 0 && plural(workers, "worker")].filter(Boolean).join(" · "))),
    description && h("p.text", null, description),
    augments.filter(([, { ok }]) => !ok).map(([augment, { detail }]) => notice(`${augment}: ${detail}`)),
    h("div.row", null,
      kind !== "workflow" && h("a.button", { href: link("chat", { agent: name }) }, "Chat"),
      h("a.button", { href: link("runs", { agent: name }) }, "Runs")),
    tools.length > 0 && h("ul.tools", { "aria-label": "Tools" }, tools.map(tool)));
}

export function agents(page) {
  const body = h("div");
  watch(page, () => items("agents.list"), (found) => fill(body, found.length
    ? h("div.cards", null, found.map(card))
    : h("div.card", null, empty("agents", "No agents", "This gateway serves none that you may use."))));
  return [heading("Agents", "What this gateway can run, and with which tools."), body];
}
