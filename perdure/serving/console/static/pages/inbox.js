import { items } from "../lib/api.js";
import { fill, h, keyed } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { watch } from "../lib/watch.js";
import { confirmed } from "../parts/dialog.js";
import { action, toast } from "../parts/feedback.js";
import { DECISIONS, requestCard } from "../parts/request.js";
import { empty, heading, select } from "../parts/widgets.js";

const KINDS = [["", "Everything"], ["approval", "Approvals"], ["question", "Questions"], ["doubt", "Doubts"]];
const PAGE = 200;

async function decideAll(requests, label, decide) {
  const count = plural(requests.length, requests[0].kind);
  if (!(await confirmed(`Settle ${count}?`, "Each gets the same decision, which cannot be taken back.", label))) return;
  const errors = [];
  for (const { id } of requests) await decide(id).catch((error) => errors.push(error));
  if (errors.length) toast(`${errors.length} of ${count} could not be settled. ${errors[0].message}`, "bad");
  else toast(`Settled ${count}.`);
}

export function inbox(page) {
  const { kind = "" } = page.query;
  const list = h("div.stack");
  const decisions = h("div.row.push");
  const boxes = () => [...list.querySelectorAll("input[type=checkbox]")];
  const all = h("input", { type: "checkbox", onchange() {
    for (const box of boxes()) box.checked = all.checked;
    showDecisions();
  } });
  const bulk = h("div.card.row.bulk", { hidden: true }, h("label.row", null, all, "Select all"), decisions);
  const nothing = h("div.card", { hidden: true }, empty("inbox", "Nothing needs you", "New requests appear here."));
  const more = h("p.muted", { hidden: true }, `These are the oldest ${PAGE}. More appear as you settle them.`);

  function showDecisions() {
    const chosen = boxes().filter((box) => box.checked).map((box) => box.request);
    all.checked = chosen.length > 0 && chosen.length === boxes().length;
    fill(decisions, Object.entries(Object.groupBy(chosen, (request) => request.kind)).map(([name, requests]) => [
      h("span.muted", null, plural(requests.length, name)),
      Object.entries(DECISIONS[name]).map(([label, decide]) =>
        action(label, () => decideAll(requests, label, decide).then(refresh))),
    ]));
  }

  function card(request) {
    const box = request.kind in DECISIONS &&
      h("input", { type: "checkbox", "aria-label": `Select ${request.tool}`, onchange: showDecisions });
    return requestCard(request, refresh, { checkbox: box && Object.assign(box, { request }) });
  }

  const refresh = watch(page, () => items("requests.list", { kind, limit: PAGE }), (requests) => {
    keyed(list, requests, (request) => request.id, card);
    nothing.hidden = requests.length > 0;
    more.hidden = requests.length < PAGE;
    bulk.hidden = boxes().length === 0;
    showDecisions();
    page.recount();
  });
  return [
    heading("Inbox", "Approvals, questions and doubts that wait for a person.",
      select("Kind", KINDS, kind, (value) => page.go({ kind: value }))),
    bulk, list, nothing, more,
  ];
}
