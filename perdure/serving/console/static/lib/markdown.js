// Markdown as DOM nodes. HTML stays text, and an image becomes a link, so that a model cannot make the browser fetch.
import { h } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^\s*(`{3,}|~{3,})/;
const HEADING = /^#{1,6}\s+/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const QUOTE = /^> ?/;
const RULE = /^(-{3,}|\*{3,})\s*$/;
// Spans are bounded, so that text full of openers takes linear time.
const SPAN = new RegExp(
  [
    /`(?<code>[^`\n]{1,500})`/,
    /\*\*(?<strong>\S.{0,500}?)\*\*/,
    /~~(?<del>\S.{0,500}?)~~/,
    /(?<!\w)(?<mark>[*_])(?<em>[^\s*_][^*_\n]{0,500})\k<mark>(?!\w)/,
    /!?\[(?<label>[^[\]\n]{1,300})\]\((?<href>(?:https?:\/\/|mailto:)[^\s()]{1,2000})\)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

function span({ code, strong, del, em, label, href }) {
  if (code) return h("code", null, code);
  if (href) return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
  return h(strong ? "strong" : del ? "del" : "em", null, inline(strong ?? del ?? em));
}

function inline(source) {
  const nodes = [];
  let end = 0;
  for (const match of source.matchAll(SPAN)) {
    nodes.push(source.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [nodes, source.slice(end)];
}

// `lines` is reversed throughout, so that taking the next one is cheap.
function take(lines, belongs) {
  const taken = [];
  while (lines.length && belongs(lines.at(-1))) taken.push(lines.pop());
  return taken;
}

function code(lines) {
  const fence = lines.pop().match(FENCE)[1];
  const body = take(lines, (line) => !line.trim().startsWith(fence));
  lines.pop();
  return h("pre", { tabindex: 0 }, h("code", null, body.join("\n")));
}

function list(lines, depth) {
  const [, indent, marker] = lines.at(-1).match(ITEM);
  const start = parseInt(marker);
  const items = [];
  while (lines.at(-1)?.match(ITEM)?.[1] === indent) {
    const first = lines.pop().replace(ITEM, "");
    const nested = take(lines, (line) => line.startsWith(`${indent} `));
    items.push(h("li", null, inline(first), blocks(nested, depth + 1)));
  }
  return Number.isNaN(start) ? h("ul", null, items) : h("ol", { start }, items);
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|");
  const row = (tag, line) => h("tr", null, cells(line).map((cell) => h(tag, null, inline(cell.trim()))));
  const [head, , ...body] = take(lines, (line) => line.startsWith("|"));
  return h("table", null, row("th", head), body.map((line) => row("td", line)));
}

function block(lines, depth) {
  const line = lines.at(-1);
  if (FENCE.test(line)) return code(lines);
  if (HEADING.test(line)) return h("h3", null, inline(lines.pop().replace(HEADING, "")));
  if (RULE.test(line)) return lines.pop() && h("hr");
  if (ITEM.test(line)) return list(lines, depth);
  if (line.startsWith("|") && /^\|[-:| ]+$/.test(lines.at(-2) ?? "")) return table(lines);
  if (QUOTE.test(line)) {
    const quoted = take(lines, (next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
    return h("blockquote", null, blocks(quoted, depth + 1));
  }
  const goesOn = (next) => next.trim() && ![FENCE, HEADING, ITEM, QUOTE, /^\|/].some((p) => p.test(next));
  return h("p", null, inline([lines.pop(), ...take(lines, goesOn)].join("\n")));
}

function blocks(source, depth) {
  if (depth > MAX_DEPTH) return source.join("\n");
  const lines = source.toReversed();
  const nodes = [];
  while (lines.length) {
    if (lines.at(-1).trim()) nodes.push(block(lines, depth));
    else lines.pop();
  }
  return nodes;
}

export const markdown = (source) => h("div.markdown", null, blocks(source.split(/\r?\n/), 0));
