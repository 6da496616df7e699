// A table that is kept up to date. Only the rows that have changed are drawn again.
import { fill, h, keyed } from "../lib/dom.js";

/** A cell of two lines, each of which is cut to fit. */
export const twoLines = (first, second) => [
  h("div.clip", null, first),
  second && h("small.clip.muted", { title: typeof second === "string" && second }, second),
];

/**
 * `columns` maps each heading to a function of the row, and `name` is the class that sets their widths.
 * `show(rows, instead)` shows `instead` if there are no rows.
 */
export function table(name, columns, keyOf) {
  const body = h("tbody");
  const headings = Object.keys(columns).map((label) => h("th", { scope: "col" }, h("span", null, label)));
  const whole = h(`table.table.${name}`, { hidden: true }, h("thead", null, h("tr", null, headings)), body);
  const nothing = h("div");

  function draw(node, row) {
    const drawn = JSON.stringify(row);
    if (node.drawn === drawn) return node;
    node.drawn = drawn;
    const cell = ([label, of]) => h("td", { "data-label": label }, of(row));
    return fill(node, Object.entries(columns).map(cell));
  }

  function show(rows, instead) {
    keyed(body, rows, keyOf, (row) => draw(h("tr"), row), draw);
    whole.hidden = !rows.length;
    fill(nothing, !rows.length && instead);
  }

  return { node: h("div.card.listing", null, whole, nothing), show };
}
