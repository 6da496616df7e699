// A change plan, with its added and removed lines in colour.
import { h } from "../lib/dom.js";
import { unmasked } from "../lib/format.js";

const TONES = { "+": "good", "-": "bad", "@": "busy" };

export const isDiff = (text) => /^--- .*\n\+\+\+ /m.test(text);

export function diff(text) {
  const tone = (line) => (/^(---|\+\+\+) (a\/|b\/|\/dev\/null)/.test(line) ? "plain" : TONES[line[0]]);
  return h("pre.diff", { tabindex: 0, "aria-label": "Proposed changes" },
    unmasked(text).split("\n").map((line) => h("span", { class: tone(line) }, line)));
}
