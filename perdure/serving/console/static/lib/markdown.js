// Draws Markdown. The gateway parses it into nodes, so no string is ever read as HTML here.
import { items } from "./api.js";
import { fill, h } from "./dom.js";
import { pause } from "./watch.js";

/** The most characters that the gateway parses in one call. A longer text is shown as it is. */
const MAX_CHARACTERS = 100_000;
const MAX_TEXTS = 1000;

/** The tags that are made as they come. Of a tag that is unknown, only the content is shown. */
const SIMPLE = new Set("p ul ol li blockquote hr thead tbody tr th td em strong s code".split(" "));

const plain = (text) => [{ tag: "p", line: 0, children: [text] }];

/** The nodes of each text, in as few calls as the gateway's limits allow. */
export async function parse(texts) {
  const parsed = new Map();
  const batches = [];
  let room = -1;
  for (const text of new Set(texts)) {
    if (text.length > MAX_CHARACTERS) {
      parsed.set(text, plain(text));
      continue;
    }
    if (text.length > room || batches.at(-1).length === MAX_TEXTS) {
      batches.push([]);
      room = MAX_CHARACTERS;
    }
    batches.at(-1).push(text);
    room -= text.length;
  }
  for (const batch of batches) {
    // A reply that is still being written may end in half of an emoji.
    const found = await items("markdown.parse", { texts: batch.map((text) => text.toWellFormed()) });
    batch.forEach((text, index) => parsed.set(text, found[index]));
  }
  return parsed;
}

function element(node, isOutermost = false) {
  if (typeof node === "string") return node;
  const { tag, href, title, start, align } = node;
  const children = node.children.map((child) => element(child));
  // A block takes its direction from its first letter, and the search for that skips whatever has a `dir`.
  const dir = isOutermost && "auto";
  if (tag === "a" && /^(https?|mailto):/i.test(href)) {
    return h("a", { href, title, target: "_blank", rel: "noopener noreferrer" }, children);
  }
  if (tag === "pre") return h("pre", { tabindex: 0, dir: "ltr" }, children);
  if (tag === "table") return h("div.wide", { tabindex: 0, dir }, h("table", null, children));
  // The page has the first two levels of heading.
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, { dir }, children);
  return SIMPLE.has(tag) ? h(tag, { dir, start, "data-align": align }, children) : children;
}

const elements = (nodes) => nodes.map((node) => element(node, true));

export const markdown = (nodes) => h("div.markdown", null, elements(nodes));

/**
 * Markdown that grows while a model writes it. Blocks that can no longer change are left alone, so neither
 * the parsing nor the drawing grows with the reply. `change` is given each function that alters the page.
 */
export function growingMarkdown(signal, change) {
  const open = h("div.open");
  const node = h("div.markdown", null, open);
  let unsettled = "";
  let isBehind = false;
  let isDrawing = false;

  function draw(text, nodes) {
    // More text may still join the last block to the one before it, as when "2" becomes "2. Next".
    const settled = nodes.slice(0, -2);
    const changing = nodes.slice(-2);
    open.before(...elements(settled));
    fill(open, elements(changing));
    if (settled.length) unsettled = unsettled.slice(startOfLine(text, changing[0].line));
  }

  async function catchUp() {
    isDrawing = true;
    while (isBehind && !signal.aborted) {
      isBehind = false;
      const text = unsettled;
      // If the call fails, the words still appear, and get their form from the next one.
      const nodes = await parse([text]).then((parsed) => parsed.get(text), () => plain(text));
      change(() => draw(text, nodes));
      // One long block, such as a listing, is parsed whole each time, and so less often.
      await pause(40 + unsettled.length / 50, signal);
    }
    isDrawing = false;
  }

  function add(text) {
    unsettled += text;
    isBehind = true;
    if (!isDrawing) catchUp();
  }

  return { node, add };
}

function startOfLine(text, line) {
  const ending = [...text.matchAll(/\r\n?|\n/g)][line - 1];
  return ending.index + ending[0].length;
}
