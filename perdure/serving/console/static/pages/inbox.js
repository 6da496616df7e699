// Every request that waits for this person, to be settled one by one or in bulk.
import { call } from "../lib/api.js";
import { fill, focusOn, h } from "../lib/dom.js";
import { watch } from "../lib/watch.js";
import { action } from "../parts/feedback.js";
import { bulkButtons } from "../parts/request/bulk.js";
import { requestList } from "../parts/requests.js";
import { empty, heading, select } from "../parts/widgets.js";

const KINDS = [["", "Everything"], ["approval", "Approvals"], ["question", "Questions"], ["doubt", "Doubts"]];
const PAGE = 200;

export function inbox(page) {
  const { kind = "" } = page.query;
  const list = requestList({ changed, ticked: drawControls });
  const all = h("input", { type: "checkbox", onchange: tickAll });
  const clear = action("Clear settled", clearSettled, "quiet.push");
  const choosing = h("div.row.choosing", { hidden: true }, h("label.row", null, all, "Select all"), clear);
  const bulk = h("section.card.stack.bulk", { hidden: true, "aria-label": "Selected" });
  const nothing = h("div.card", { hidden: true },
    empty("inbox", "Nothing needs you", "New requests appear here."));
  const more = h("p.muted", { hidden: true },
    `These are the oldest ${PAGE}. More appear as you settle them.`);
  const tickable = () => list.cards().filter((card) => card.isOpen && card.checkbox);

  function tickAll() {
    for (const card of tickable()) card.checkbox.checked = all.checked;
    drawControls();
  }

  function clearSettled() {
    list.clearSettled();
    drawControls();
  }

  function drawControls() {
    const focused = document.activeElement;
    const chosen = tickable().filter((card) => card.checkbox.checked);
    all.checked = chosen.length > 0 && chosen.length === tickable().length;
    all.disabled = tickable().length === 0;
    choosing.hidden = list.cards().length === 0;
    clear.hidden = list.cards().every((card) => card.isOpen);
    bulk.hidden = chosen.length === 0;
    fill(bulk, bulkButtons(chosen, changed));
    if (document.activeElement.closest("[hidden]") || focused.disabled) focusOn(bulk.closest("main"));
  }

  function changed() {
    drawControls();
    return refresh();
  }

  function show({ items: requests, next }) {
    list.show(requests);
    nothing.hidden = requests.length > 0;
    more.hidden = !next;
    drawControls();
    page.recount();
  }

  const refresh = watch(page, () => call("requests.list", { kind, limit: PAGE }), show);
  const filter = select("Kind", KINDS, kind, (value) => page.go({ kind: value }));
  const top = heading("Inbox", "Approvals, questions and doubts that wait for a person.", filter);
  return [top, choosing, list.node, nothing, more, bulk];
}
