// One decision for many cards. Each card sends it, with its own edits and note.
import { fill, h } from "../../lib/dom.js";
import { plural } from "../../lib/format.js";
import { dialog } from "../dialog.js";
import { action, toast } from "../feedback.js";
import { argumentList } from "./arguments.js";
import { decisionsFor } from "./decisions.js";

const entry = ({ request, edits, note }, { noteIsResult }) =>
  h("li", null,
    h("b", null, request.tool),
    h("span.muted", null, ` by ${request.agent} for ${request.caller}`),
    argumentList(request.arguments, edits),
    note && h("p.text", null, `${noteIsResult ? "Result" : "Reason"}: ${note}`));

/** Lists what will be decided, and then decides it. One that fails does not stop the others. */
async function decideAll(cards, decision) {
  const count = plural(cards.length, cards[0].request.kind);
  const label = "Reason, for those without their own";
  const reason = h("input", { placeholder: label, "aria-label": label, maxlength: 8000 });
  const progress = h("p.muted", { role: "status" }, "This cannot be taken back.");
  const errors = [];

  async function submit() {
    reason.readOnly = true;
    for (const [index, card] of cards.entries()) {
      fill(progress, `Sending ${index + 1} of ${cards.length}…`);
      await card.decide(decision.outcome, reason.value.trim()).catch((error) => errors.push(error));
    }
  }

  const entries = cards.map((card) => entry(card, decision));
  const list = h("ul.calls", { tabindex: 0, "aria-label": count }, entries);
  const body = [list, !decision.noteIsResult && reason, progress];
  if (!(await dialog({ title: `Settle ${count}?`, body, verb: decision.label, submit }))) return;
  if (errors.length) toast(`${errors.length} of ${count} could not be settled. ${errors[0].message}`, "bad");
  else toast(`Settled ${count}.`);
}

/** A row of buttons for each group of cards that allow the same decisions. */
export function bulkButtons(cards, changed) {
  const groups = Object.groupBy(cards, ({ request }) => `${request.kind} ${request.run_ended}`);
  return Object.values(groups).map((alike) => {
    const { request } = alike[0];
    const count = plural(alike.length, request.kind) + (request.run_ended ? " of ended runs" : "");
    const buttons = decisionsFor(request).map((decision) =>
      action(decision.label, () => decideAll(alike, decision).then(changed), decision.style));
    return h("div.row", null, h("b", null, count), h("div.row.push", null, buttons));
  });
}
