// A figure, with a bar chart of it over time.
import { h, svg } from "../lib/dom.js";

const STAMP = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
const stamp = (time) => new Date(time).toLocaleString([], STAMP);

/** A figure for the whole of `stats`, above a bar for each of its periods. */
export function chart(stats, title, valueOf, format) {
  const shown = (period) => (valueOf(period) == null ? "–" : format(valueOf(period)));
  const peak = Math.max(0, ...stats.series.map((period) => valueOf(period) ?? 0));
  const bars = stats.series.map((period, index) => {
    const height = Math.max(2, (100 * valueOf(period)) / (peak || 1));
    const box = { x: index * 10 + 1, width: 8, y: 100 - height, height, class: !valueOf(period) && "blank" };
    return svg("rect", box, svg("title", null, `${stamp(period.since)}: ${shown(period)}`));
  });
  const viewBox = `0 0 ${bars.length * 10} 100`;
  const label = `${title} over time, at most ${format(peak)}`;
  return h("figure.card.padded.chart.stack", null,
    h("figcaption.row.muted", null, title, peak > 0 && h("small.push", null, `peak ${format(peak)}`)),
    h("p.figure", null, shown(stats)),
    svg("svg", { viewBox, preserveAspectRatio: "none", role: "img", "aria-label": label }, bars),
    h("div.row", null, h("small", null, stamp(stats.since)), h("small.push", null, "now")));
}
