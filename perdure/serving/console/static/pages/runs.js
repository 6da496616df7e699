// The list of runs: searching it, and resuming or cancelling many at once.
import { call, items } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { cost, plural, tokens, waitInWords } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { RUN_STATUSES, capitalized, causeOf, labelOf } from "../lib/words.js";
import { CANCEL, RESUME, applyToMatches, applyToRuns } from "../parts/bulk-runs.js";
import { action } from "../parts/feedback.js";
import { table, twoLines } from "../parts/table.js";
import { badge, empty, heading, link, runLink, select, when } from "../parts/widgets.js";

const PAGE = 50;

/** What a run waits for, or what it has died of. */
function causeIn({ status, reason, requests }) {
  const asked = ({ kind, tool }) => (tool ? `${tool}: ${labelOf(kind)}` : labelOf(kind));
  if (requests.length) return [...new Set(requests.map(asked))].join(", ");
  return reason && ["queued", "waiting"].includes(status) ? waitInWords(reason) : reason;
}

const COLUMNS = {
  Run: ({ id, preview, parent }) =>
    twoLines([parent && h("span.tag", null, "child"), h("span.mono", { title: id }, runLink(id))], preview),
  Agent: ({ agent, thread }) => twoLines(agent, thread),
  Status: (run) => twoLines(badge(run.status), causeIn(run)),
  Started: ({ created_at: started, caller }) => twoLines(when(started), `by ${caller}`),
  Cost: ({ usage }) => twoLines(cost(usage.cost), `${tokens(usage)} tokens`),
};

function filterBar(page, agents) {
  const { q = "", status = "", agent = "", code, since, children } = page.query;
  const isOwner = page.me.trust === "owner";
  const go = (changes) => page.go({ ...changes, after: "" });
  const box = h("input", {
    type: "search",
    value: q,
    "aria-label": "Search",
    placeholder: isOwner ? "Id, thread, caller or metadata" : "Id or thread",
    oninput: () => box.value || !q || go({ q: "" }),
  });
  function onsubmit(event) {
    event.preventDefault();
    go({ q: box.value.trim() });
  }
  const statuses = RUN_STATUSES.map((each) => [each, capitalized(labelOf(each))]);
  const names = [...new Set([...agents, agent].filter(Boolean))].map((name) => [name, name]);
  const withChildren = h("input", {
    type: "checkbox",
    checked: Boolean(children),
    "aria-label": "Include children",
    onchange: () => go({ children: withChildren.checked ? "yes" : "" }),
  });
  const chip = (words, changes) =>
    h("button", { type: "button", title: "Remove this filter", onclick: () => go(changes) }, words, " ×");
  return h("form.row.filters", { role: "search", onsubmit },
    box,
    h("button", null, "Search"),
    select("Status", [["", "Any status"], ...statuses], status, (value) => go({ status: value, code: "" })),
    select("Agent", [["", "All agents"], ...names], agent, (value) => go({ agent: value })),
    isOwner && h("label.row", null, withChildren, "Include children"),
    code && chip(`Cause: ${causeOf(code)}`, { code: "" }),
    since && chip(`Last ${plural(Math.ceil(since / 3600), "hour")}`, { since: "" }));
}

function nothingFound({ query, me }) {
  if (!query.q) return empty("runs", "No runs here", "Change the filters, or start a run from Agents.");
  const ofUsers = me.trust === "owner" ? " For a user's older run or thread, write @USER~NAME." : "";
  const hint = `A whole name is found among all runs, and a part of one among the newest 2,000.${ofUsers}`;
  return empty("runs", "Nothing matches", hint);
}

export async function runs(page) {
  const { q, status, agent, code, since, children, after } = page.query;
  const filters = { status, agent, code, since, roots: !children };
  const ticked = new Set();
  let latest = [];
  let shown = [];
  let isPointedAt = false;

  function tickBox({ id }) {
    function onchange({ target }) {
      if (target.checked) ticked.add(id);
      else ticked.delete(id);
      draw();
    }
    return h("input", { type: "checkbox", checked: ticked.has(id), "aria-label": `Select ${id}`, onchange });
  }

  const list = table("runs", { Select: tickBox, ...COLUMNS }, (run) => run.id);
  const all = h("input", { type: "checkbox", "aria-label": "Select all" });
  all.addEventListener("change", () => tickAll(all.checked));
  const count = h("span.muted");
  const offers = h("span.row.push");
  const pages = h("div.row");

  function tickAll(isTicked) {
    ticked.clear();
    if (isTicked) shown.forEach(({ id }) => ticked.add(id));
    for (const box of list.node.querySelectorAll("tbody input")) box.checked = isTicked;
    draw();
  }

  function offer(label, work, style) {
    return action(label, async () => {
      if (!(await work())) return;
      tickAll(false);
      await refresh();
      catchUp();
    }, style);
  }

  function offersFor(verb, style) {
    const chosen = shown.filter((run) => ticked.has(run.id));
    if (chosen.some((run) => verb.statuses.includes(run.status))) {
      return offer(verb.name, () => applyToRuns(verb, chosen), style);
    }
    const takesAll = !ticked.size && !q && shown.length > 0 && page.me.trust === "owner";
    return takesAll && verb.statuses.includes(status) &&
      offer(`${verb.name} all that match`, () => applyToMatches(verb, filters), style);
  }

  function catchUp() {
    shown = latest;
    for (const id of ticked) {
      if (!shown.some((run) => run.id === id)) ticked.delete(id);
    }
    draw();
  }

  /** While the operator points at rows or has ticked some, they change in place, and none comes or goes. */
  function draw() {
    const isHeld = shown.length > 0 && (isPointedAt || ticked.size > 0);
    shown = isHeld ? shown.map((old) => latest.find((run) => run.id === old.id) ?? old) : latest;
    const isBehind = shown.length !== latest.length || shown.some((run, index) => run !== latest[index]);
    list.show(shown, nothingFound(page));
    all.checked = shown.length > 0 && ticked.size === shown.length;
    all.indeterminate = ticked.size > 0 && !all.checked;
    fill(count, ticked.size ? `${ticked.size} selected` : "Select all");
    fill(offers,
      isBehind && h("button", { type: "button", onclick: catchUp }, "Update the list"),
      offersFor(RESUME),
      offersFor(CANCEL, "danger"));
  }

  list.node.addEventListener("pointerenter", (event) => (isPointedAt = event.pointerType === "mouse"));
  list.node.addEventListener("pointerleave", () => {
    isPointedAt = false;
    if (!ticked.size && shown.length) catchUp();
  });

  const pageLink = (label, from) =>
    h("a.button", { href: link("runs", { ...page.query, after: from }) }, label);
  const load = () => call("runs.search", { ...filters, q, after, limit: PAGE });
  const refresh = watch(page, load, (found) => {
    latest = found.items;
    draw();
    fill(pages, after && pageLink("Newest", ""), found.next && pageLink("Older", found.next));
  }, q ? 10_000 : 3000);

  const agents = (await items("agents.list")).map(({ name }) => name);
  return [
    heading("Runs", "What your agents have done, newest first."),
    filterBar(page, agents),
    h("div.row.selection", null, h("label.row", null, all, count), offers),
    list.node,
    pages,
  ];
}
