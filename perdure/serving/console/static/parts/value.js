// Shows any value, such as a tool's result, as labelled text in place of JSON.
import { h } from "../lib/dom.js";
import { text, wordsFor } from "../lib/format.js";

/** A value that is deeper or longer is shown as JSON, which takes one element however large it is. */
const MAX_DEPTH = 3;
const MAX_PARTS = 50;
const LONG_TEXT = 1500;

const scrolling = (words) => h("pre", { tabindex: 0 }, words);

/** `rows` are pairs of a label and what to show beside it. */
export const labelled = (rows) =>
  h("dl.labelled", null, rows.map(([label, shown]) => [h("dt", null, label), h("dd", null, shown)]));

export function valueView(value, depth = 0) {
  const words = wordsFor(value);
  if (words?.length > LONG_TEXT) return scrolling(words);
  if (words) return h("span.text", { dir: "auto" }, words);
  const parts = words === null ? Object.entries(value) : [];
  if (!parts.length) return h("span.muted", null, value == null ? "none" : "empty");
  if (depth >= MAX_DEPTH || parts.length > MAX_PARTS) return scrolling(text(value));
  const views = parts.map(([name, each]) => [name, valueView(each, depth + 1)]);
  if (!Array.isArray(value)) return labelled(views);
  return h("ul.items", null, views.map(([, view]) => h("li", null, view)));
}
