// Small pieces that every page uses.
import { h } from "../lib/dom.js";
import { ago, moment } from "../lib/format.js";
import { labelOf, toneOf } from "../lib/words.js";
import { icon } from "./icons.js";

export const badge = (state) => h(`span.badge.${toneOf(state)}`, null, labelOf(state));
export const notice = (message, tone = "bad") => h(`p.notice.${tone}`, null, message);
export const when = (time) =>
  h("time", { datetime: time, "data-ago": true, title: moment(time) }, ago(time));

/** The address of a page. Parts of `query` that are empty are left out. */
export function link(page, query = {}) {
  const pairs = Object.entries(query).filter(([, value]) => value);
  return pairs.length ? `#/${page}?${new URLSearchParams(pairs)}` : `#/${page}`;
}

export const runLink = (id, label = id) => h("a", { href: link("run", { id }) }, label);

export const heading = (title, about, ...controls) =>
  h("header.heading", null,
    h("div", null, h("h1", null, title), h("p.muted", null, about)),
    h("div.row", null, controls));

export const empty = (symbol, title, hint) =>
  h("div.empty", null, icon(symbol), h("h2", null, title), h("p.muted", null, hint));

export const tiles = (figures) =>
  h("dl.tiles", null, Object.entries(figures).map(([label, value]) =>
    h("div.card.padded", null, h("dt", null, label), h("dd", null, value))));

/** `options` are pairs of value and label. */
export const select = (label, options, chosen, onchange) =>
  h("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) },
    options.map(([value, name]) => h("option", { value, selected: value === chosen }, name)));
