import { h } from "../lib/dom.js";
import { text, textOf } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";
import { icon } from "./icons.js";
import { badge } from "./widgets.js";

const used = (summary, detail) =>
  h("details.used", null, h("summary", null, icon("tool"), summary), h("pre", { tabindex: 0 }, detail));

export const said = (words) => h("p.said.text", null, words);

function block(part) {
  if (part.type === "text") return markdown(part.text);
  if (part.type === "tool_use") return used(`Called ${part.name}`, text(part.arguments ?? part.raw));
  if (part.type === "tool_result") {
    return used([`Result of ${part.name}`, part.is_error && badge("failed")], textOf(part.content ?? []));
  }
  return ["image", "file"].includes(part.type) && h("p.muted", null, `(${part.type} attached)`);
}

export function message({ role, blocks, interrupted }) {
  if (role === "user") return said(textOf(blocks) || "(attachment)");
  return h("div.stack", null, blocks.map(block), interrupted && h("p.muted", null, "Stopped part-way."));
}
